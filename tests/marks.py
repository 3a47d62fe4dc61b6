"""Puts some of a test's cases in the slow suite."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_unless(quick, cases):
    return [case if case in quick else slow(case) for case in cases]
