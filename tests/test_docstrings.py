"""Every public name has a docstring with an example, and the examples run."""

import doctest
import importlib
import inspect

import pytest

import haframe_fast as hf

OPTIONAL = ["plots", "sklearn", "torchmetrics"]  # public modules that need an extra
MODULES = ["", *(name for name in hf.__all__ if inspect.ismodule(getattr(hf, name))), *OPTIONAL]


def public_names(module):
    """The functions and classes that a module exports."""
    names = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
    members = {name: getattr(module, name) for name in names}
    return {name: each for name, each in members.items() if inspect.isclass(each) or inspect.isroutine(each)}


def examples(name, member):
    """The doctests of a function, or of a class and its methods. Each starts with no names."""
    return [test for test in doctest.DocTestFinder().find(member, name, globs={}) if test.examples]


@pytest.fixture(params=MODULES, ids=lambda name: name or "top")
def module(request):
    name = f"haframe_fast.{request.param}".rstrip(".")
    if request.param in OPTIONAL:
        return pytest.importorskip(name, exc_type=ImportError)
    return importlib.import_module(name)


def test_the_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    for name, member in public_names(module).items():
        for test in examples(name, member):
            runner.run(test, out=report.append)
    assert not report, "".join(report)


def test_every_public_name_has_an_example(module):
    wanted = {
        name: member
        for name, member in public_names(module).items()
        if not (inspect.isclass(member) and issubclass(member, Exception))
    }
    assert wanted
    assert [name for name, member in wanted.items() if not examples(name, member)] == []
