"""The docstring of each public callable documents its parameters and return value, and has a passing example."""

import doctest
import inspect
import re

import pytest

import fitline as fl

PUBLIC_MEMBERS = {name: getattr(fl, name) for name in fl.__all__} | {"format_table": fl.text.format_table}
PUBLIC_MEMBERS |= {f"Model.{name}": member for name, member in inspect.getmembers(fl.Model) if not name.startswith("_")}
PUBLIC_CALLABLES = {
    name: member
    for name, member in PUBLIC_MEMBERS.items()
    if inspect.isfunction(member) or (inspect.isclass(member) and not issubclass(member, Exception))
}
VALUE_RETURNING_FUNCTION_NAMES = [
    name
    for name, member in PUBLIC_CALLABLES.items()
    if inspect.isfunction(member) and inspect.signature(member).return_annotation is not None and name != "watch"
]


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_docstring_example_passes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    houses = fl.read(fl.example("houses"))
    namespace = {"fl": fl, "houses": houses, "model": fl.fit(houses, "price ~ area + zone")}
    docstring = inspect.getdoc(PUBLIC_CALLABLES[name])
    examples = doctest.DocTestParser().get_doctest(docstring, namespace, name, name, 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted > 0
    assert result.failed == 0


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_docstring_documents_every_parameter(name):
    member = PUBLIC_CALLABLES[name]
    entry_labels = re.findall(r"^ {4}([\w, *]+):", inspect.getdoc(member), re.MULTILINE)
    documented_names = set(re.findall(r"\w+", " ".join(entry_labels)))
    parameter_names = {parameter for parameter in inspect.signature(member).parameters if not parameter.startswith("_")}
    assert parameter_names - {"self"} <= documented_names


@pytest.mark.parametrize("name", VALUE_RETURNING_FUNCTION_NAMES)
def test_docstring_documents_return_value(name):
    assert "Returns:" in inspect.getdoc(PUBLIC_CALLABLES[name])
