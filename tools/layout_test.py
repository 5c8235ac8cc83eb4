"""The layout that docs/architecture.md describes."""

import re

import pytest
from harness import ROOT

# Every directory may also include its own headers and the public ones.
LOWER_LAYERS = {
    "include": (),
    "core": (),
    "files": ("core/",),
    "reference": ("core/",),
    "kernels": ("core/",),
    "conformance": ("core/", "files/", "reference/", "kernels/"),
    "models": ("core/", "files/", "reference/", "kernels/", "conformance/"),
    "reports": ("core/", "conformance/results/"),
}
FAMILIES = sorted(path.parent.name for path in ROOT.glob("models/*/family.cpp"))


def list_sources(directory, with_tests=False):
    paths = [path for path in (ROOT / directory).rglob("*") if path.suffix in (".h", ".cpp")]
    assert paths
    return [path for path in paths if with_tests or not path.stem.endswith(("_test", "_fuzz"))]


def list_includes(path):
    """The project's headers. An .inc file is data that the build embeds."""
    return re.findall(r'^#include "(.*\.h)"', path.read_text(), re.MULTILINE)


@pytest.mark.parametrize("directory", LOWER_LAYERS)
def test_a_directory_includes_only_lower_layers(directory):
    allowed = ("ulpgate/", f"{directory}/", *LOWER_LAYERS[directory])
    includes = [(path, name) for path in list_sources(directory) for name in list_includes(path)]
    assert [(path, name) for path, name in includes if not name.startswith(allowed)] == []


@pytest.mark.parametrize("directory", [*LOWER_LAYERS, "tools"])
def test_includes_name_real_paths(directory):
    for path in list_sources(directory, with_tests=True):
        for name in list_includes(path):
            assert (ROOT / ("include" if name.startswith("ulpgate/") else "") / name).is_file(), path


def test_there_are_at_most_ten_public_headers():
    assert len(list_sources("include")) <= 10


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_registry_includes_a_family(family):
    includers = {
        path.relative_to(ROOT).as_posix()
        for directory in (*LOWER_LAYERS, "tools")
        for path in list_sources(directory)
        if path.parent.name != family
        and any(name.startswith(f"models/{family}/") for name in list_includes(path))
    }
    assert includers == {"models/common/registry.cpp"}


@pytest.mark.parametrize(
    "directory", [*(name for name in LOWER_LAYERS if name != "models"), "tools/cli", "tools/python"]
)
def test_only_models_names_a_model_or_a_stage(directory):
    stage_sources = "".join(path.read_text() for path in list_sources("models"))
    roles = set(re.findall(r'add_stage\(\s*"(\w+[._][\w.]+)"', stage_sources))
    assert {"attn.probs", "final_norm"} <= roles
    words = [*FAMILIES, "rwkv", "mobius", "mistral", "qwen", "gemma", *(f'{role}"' for role in roles)]
    pattern = re.compile("|".join(rf"\b{re.escape(word)}(?!\.cpp|-gguf)" for word in words), re.IGNORECASE)
    sources = list_sources(directory, with_tests=True)
    assert [
        (path, pattern.findall(path.read_text())) for path in sources if pattern.search(path.read_text())
    ] == []
