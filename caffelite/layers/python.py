"""`type: "Python"`: a user's Layer subclass, found through `python_param`. Nothing else in a model runs code."""

import importlib
import inspect
from typing import Any

from ..errors import ModelError, did_you_mean, logger
from ..layer import Layer, register_layer
from .forks.proposal import PythonProposalLayer

_FASTER_RCNN_PROPOSAL = "rpn.proposal_layer", "ProposalLayer"


@register_layer("Python")
class PythonLayer(Layer):
    """The class `layer` in the module `module`, which must be on Python's path. It runs on the host."""

    @classmethod
    def instance_for(cls, param: Any, allow_python: bool) -> Layer:
        module_name, class_name = param.python_param.module, param.python_param.layer
        if not allow_python:
            raise ModelError(f"would import the Python module {module_name!r}, and Python layers are not allowed here")
        if not class_name or not all(part.isidentifier() for part in module_name.replace("-", "_").split(".")):
            raise ModelError(f"python_param needs a module's name and a layer, not {module_name!r} and {class_name!r}")
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if error.name == "caffe":
                raise ModelError(
                    f"its Python module {module_name!r} needs `caffe`; call caffelite.install_as_caffe() first"
                ) from None
            if not f"{module_name}.".startswith(f"{error.name}."):  # the module is there, but lacks one of its own
                raise
            if (module_name, class_name) != _FASTER_RCNN_PROPOSAL:
                raise ModelError(
                    f"its Python module {module_name!r} was not found; add its folder to PYTHONPATH"
                ) from None
            logger.warning("Layer %r: %s was not found, so the built-in Proposal layer runs", param.name, module_name)
            return PythonProposalLayer()
        found = getattr(module, class_name, None)
        if found is None:
            raise ModelError(f"module {module_name!r} has no {class_name!r}{did_you_mean(class_name, vars(module))}")
        if not (isinstance(found, type) and issubclass(found, Layer)):
            raise ModelError(f"{module_name}.{class_name} is not a subclass of caffelite.Layer")
        # Caffe passes the LayerParameter to the constructor, which a class of ours need not take.
        return found(param) if inspect.signature(found).parameters else found()
