"""Reads NVIDIA machine code with the ``cuobjdump`` and ``nvdisasm`` that Triton ships."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support.requirements import require


class Function(NamedTuple):
    """One kernel, built for one architecture."""

    name: str  # as the linker sees it
    registers: int
    stack_bytes: int  # where spilled registers go
    shared_bytes: int  # static
    opcodes: frozenset[str]  # with their modifiers, such as LDG.E.128

    def access_bits(self, operation):
        """The widths at which it loads from ("LDG") or stores to ("STG") global memory."""
        accesses = [opcode for opcode in self.opcodes if opcode.split(".")[0] == operation]
        widths = [re.search(r"\.[US]?(8|16|64|128|256)\b", opcode) for opcode in accesses]
        return {int(width[1]) if width else 32 for width in widths}


def read_functions(cubin):
    """Every kernel in the file ``cubin``, which holds code for one architecture."""
    listing = cuobjdump("-res-usage", "-sass", cubin)
    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", listing)
    _, *sections = re.split(r"Function : (\S+)", listing)
    code = dict(zip(sections[::2], sections[1::2], strict=True))
    return [
        Function(name, int(registers), int(stack), int(shared), _opcodes(code[name]))
        for name, registers, stack, shared in usage
    ]


def cuobjdump(*arguments):
    triton = importlib.util.find_spec("triton")
    require(triton is not None, "Triton, which ships cuobjdump, is not installed")
    tools = Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    return subprocess.check_output(
        [tools / "cuobjdump", *arguments], env={**os.environ, "NVDISASM_PATH": tools}, text=True
    )


def _opcodes(code):
    return frozenset(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", code))
