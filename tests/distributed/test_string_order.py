"""The order of a set of strings, by which a dataset may number its words or classes."""

import sys

from experiment.distributed.launcher import process_variables
from tests.support import command

LIST_LETTERS = "print(*set('abcdefghijklmnopqrstuvwxyz'))"


def test_launched_processes_list_a_set_in_one_order(monkeypatch):
    def order(rank):
        variables = process_variables(rank, 2, 0, 0.0)
        return command("-S", "-c", LIST_LETTERS, program=[sys.executable], env=variables).stdout

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    usual_order = order(0)
    assert order(1) == usual_order
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    assert order(0) == order(1) != usual_order
