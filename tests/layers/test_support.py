"""The list of expected refusals is true, and has nothing to spare."""

from fnmatch import fnmatchcase

import pytest

from caffelite.devices.formats import PRECISIONS
from caffelite.engines import Unsupported
from caffelite.engines.caffe.pool import PoolKernel

from ..engines import test_methods
from . import cases
from .support import REFUSALS, assert_refused, expected_refusal, has_kernel, net_on, parametrize, triples

CASES = cases.CASES + test_methods.CASES


@parametrize([triple for triple in triples(CASES) if expected_refusal(*triple)])
def test_an_expected_refusal_happens_for_its_reason(case, engine, precision):
    assert_refused(case, engine, precision)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_our_cuda_kernels_take_and_refuse_the_same_cases_without_a_gpu(dry_gpu, precision):
    for triple in triples(CASES, ["FUSED", "CAFFE"], [precision]):
        if expected_refusal(*triple):
            assert_refused(*triple)
        elif has_kernel(*triple[:2]):
            net_on(*triple)


def test_a_kernel_that_starts_to_refuse_is_noticed_though_plain_maths_stands_in(dry_gpu, monkeypatch):
    def refuse(*_):
        raise Unsupported("not today")

    monkeypatch.setattr(PoolKernel, "__init__", refuse)
    with pytest.raises(AssertionError, match="see REFUSALS"):
        net_on(cases.pooling("max", (1, 1, 4, 4), "kernel_size: 2"), "CAFFE", "fp32")


def test_every_pattern_names_a_case_that_has_a_kernel():
    for refusal in REFUSALS:
        names = [str(case) for case in CASES if has_kernel(case, refusal.engine)]
        for pattern in f"{refusal.cases} {refusal.but}".split():
            assert any(fnmatchcase(name, pattern) for name in names), (refusal.engine, pattern)
