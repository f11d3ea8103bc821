"""Every call of a KDA, GDN or convolution function in vLLM and SGLang binds to our function of that name."""

import ast
import inspect
import re
from functools import cache
from importlib import import_module

import pytest
from wheels import SOURCES

from kernlane_kernels.engines import sglang, vllm

ENGINES = {"vllm": vllm, "sglang": sglang}
# Other vendors' cards have their own functions under these names, which we do not replace.
FOREIGN = re.compile(r"/(amd|cpu|npu|xpu|test|multimodal_gen)/")
FEWEST_SITES = {"vllm": 50, "sglang": 21}  # so that a scan which finds too little fails


def local_names(tree, engine):
    """Our functions' names, by the names under which a file imports them from its own engine."""
    return {
        alias.asname or alias.name: alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.partition(".")[0] == engine)
        for alias in node.names
        if alias.name in ENGINES[engine].__all__ and alias.name != "install"
    }


@cache
def call_sites(engine):
    sites = []
    for file in sorted((SOURCES / engine).rglob("*.py")):
        place, source = file.relative_to(SOURCES).as_posix(), file.read_text(encoding="utf-8")
        if FOREIGN.search(place) or not re.search("causal_conv1d_|_kda|delta_rule", source):
            continue
        tree = ast.parse(source)
        names = local_names(tree, engine)
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and (name := names.get(ast.unparse(node.func))):
                sites.append(pytest.param(engine, name, node, id=f"{place}:{node.lineno}"))
    return sites


def candidates(engine, name):
    """vLLM has some names more than once."""
    return {functions[name] for functions in ENGINES[engine].REPLACEMENTS.values() if name in functions}


def binds(function, call):
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    signature = inspect.signature(function)
    # What `**options` holds is not known here. The test of the signatures covers it.
    bind = signature.bind if len(keywords) == len(call.keywords) else signature.bind_partial
    try:
        bind(*call.args, **keywords)
    except TypeError:
        return False
    return True


@pytest.mark.parametrize("engine", ENGINES)
def test_the_call_sites_are_found(engine):
    assert len(call_sites(engine)) >= FEWEST_SITES[engine]


@pytest.mark.parametrize(("engine", "name", "call"), [site for e in ENGINES for site in call_sites(e)])
def test_a_call_site_binds(engine, name, call):
    assert any(binds(function, call) for function in candidates(engine, name)), ast.unparse(call)


@pytest.mark.parametrize(
    ("module", "name", "ours"),
    [
        pytest.param(module, name, ours, id=f"{module}.{name}")
        for engine in ENGINES.values()
        for module, functions in engine.REPLACEMENTS.items()
        for name, ours in functions.items()
    ],
)
def test_our_parameters_start_with_the_engines_and_have_its_defaults(module, name, ours):
    parameters = inspect.signature(getattr(import_module(module), name)).parameters.values()
    theirs = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    own = list(inspect.signature(ours).parameters.values())[: len(theirs)]
    assert [p.name for p in own] == [p.name for p in theirs]
    defaults = {p.name: p.default for p in theirs if p.default is not p.empty}
    assert {p.name: p.default for p in own if p.name in defaults} == defaults
