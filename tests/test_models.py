"""Each model's documented command, as a user runs it."""

import os
import re
import subprocess
import sys

import numpy as np

from .nets import ROOT


def run(model, mode, *arguments):
    command = [sys.executable, ROOT / "models" / model / "train.py", *arguments, *["--gpu"] * (mode == "gpu")]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)


def test_cslm_beats_the_unigram_model(mode, tmp_path):
    """In this text each word is followed by one of two others, out of fifty."""
    steps = np.random.default_rng(0).choice([1, 7], size=12_000)
    (tmp_path / "text").write_text(" ".join(f"w{number % 50}" for number in steps.cumsum()), encoding="utf-8-sig")
    done = run("cslm", mode, tmp_path / "text", "--save", tmp_path / "out")
    ours, unigram = map(float, re.search(r"perplexity: ([\d.]+); unigram model: ([\d.]+)", done.stdout).groups())
    assert 1.9 < ours < 4 and 45 < unigram < 55
    assert len((tmp_path / "out/vocabulary.txt").read_text().split()) == 51


def test_cslm_refuses_a_text_that_is_too_short(tmp_path):
    (tmp_path / "text").write_text("too short")
    done = run("cslm", "cpu", tmp_path / "text")
    assert done.returncode == 2 and "has 2 words" in done.stderr


def test_the_student_approaches_its_teacher(mode):
    before, after = np.float64(
        re.findall(r"teacher ([\d.]+)%, student ([\d.]+)%, divergence ([\d.]+)", run("distill", mode).stdout)
    )
    assert after[0] == before[0] > 98 and before[1] < 40 and after[1] > after[0] - 2 and after[2] < before[2] / 20
