"""The tests, and the commands that they start, must not see the settings of the caller's shell."""

import os
import re

_SETTINGS = (
    r"GLOG_|CAFFELITE_(ENGINE|CACHE_DIR|CPU_LEVEL)|(NUMBA|OMP|OPENBLAS|MKL)_NUM_THREADS"
    r"|SLURM_|OMPI_COMM_|PMIX?_|COLUMNS$"
)

for _name in [name for name in os.environ if re.match(_SETTINGS, name)]:
    del os.environ[_name]
