"""Each entry of the table of CPU families is complete. A new family is tested by being listed."""

import pytest

import tinyconv as tc
from tests.helpers import graph_of
from tinyconv.codegen.llvm.families import ARCHITECTURES, FAMILIES, family_of
from tinyconv.runtime.cpu.host import resolve_cpu


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_an_architecture_resolves_and_its_dot_products_have_intrinsics(arch):
    cpu, family = resolve_cpu(arch, 1), ARCHITECTURES[arch]
    assert family_of(cpu.triple) is family
    for dot in cpu.dots:
        assert 32 * dot.lanes in family.dot_intrinsics[dot.name].names


def test_no_two_families_share_a_name():
    names = [name for family in FAMILIES for name in family.architectures]
    names += [name for family in FAMILIES for name in family.dot_intrinsics]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_a_family_exports_its_pool_and_its_support_test(family, tmp_path):
    *_, newest = family.architectures
    program = tc.compile(graph_of(tc.relu, (64,)), arch=f"{newest}-linux")
    code = program.export(tmp_path)[0].read_bytes()
    assert code.startswith(b"\x7fELF") and b"model_supported" in code
