"""PTX text to a flat list of instructions.

What comes out is simpler than PTX: names are resolved, calls are inlined, only branches are
predicated, and every operand is a register or a constant.
"""

import itertools
import re
from collections import ChainMap
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.emulator.errors import UnsupportedPTX

IGNORED = re.compile(r"//.*|^\s*\.(?:version|target|address_size|file|loc|pragma)\b.*", re.M)
FUNCTION_HEADER = re.compile(
    r"(?:\.\w+\s+)?\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)"
    r"\s*(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{;]*)(?P<end>[{;])"
)
STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+):|(?P<text>[^;]+);)")
INSTRUCTION = re.compile(r"(?:@(?P<negated>!)?(?P<guard>\S+)\s+)?(?P<opcode>\S+)\s*(?P<operands>.*)", re.S)
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s]+")
WORD = re.compile(r"[^\s,|+{}\[\]()]+")
VARIABLE = re.compile(
    r"(?:\.\w+\s+)?\.(?P<space>global|shared|local|param)\s+(?:\.align\s+(?P<alignment>\d+)\s+)?"
    r"\.[busf](?P<bits>\d+)\s+(?:\.ptr[^_]*?\.align\s+\d+\s+)?(?P<name>[\w$]+)(?:\[(?P<length>\d*)\])?"
    r"(?:\s*=\s*(?P<values>.*))?",
    re.S,
)
WITHOUT_RESULT = {"st", "cp", "red", "bar", "barrier", "trap"}


class Register(NamedTuple):
    number: int
    bits: int


SPECIAL_NAMES = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"]
SPECIAL_NAMES += ["%laneid", "%dynamic_smem_size"]
SPECIAL_REGISTERS = {name: Register(number, 32) for number, name in enumerate(SPECIAL_NAMES)}
CARRY = Register(len(SPECIAL_NAMES), 32)
DISCARD = Register(CARRY.number + 1, 0)


class Variable(NamedTuple):
    address: Register
    space: str
    size: int  # 0 for shared memory that is sized at the launch
    alignment: int
    contents: bytes


class Instruction(NamedTuple):
    text: str
    opcode: str
    results: list
    operands: list


@dataclass
class Branch:
    """To `target` where `guard` equals `sense`, or always if there is no guard."""

    guard: Register | None
    sense: bool
    target: int | None = None


@dataclass
class Program:
    """One kernel. A thread ends by running off the end of `code`."""

    max_threads: int | None
    code: list = field(default_factory=list)
    variables: list = field(default_factory=list)


class Function(NamedTuple):
    header: re.Match
    body: str


def parse(ptx, name):
    """The kernel called `name` in a PTX module."""
    functions, declarations = split_module(IGNORED.sub("", ptx))
    if name not in functions or functions[name].header["kind"] != "entry":
        raise LookupError(f"the module has no kernel called {name!r}")
    return Parser(functions).parse_kernel(functions[name], declarations)


def split_module(text):
    """The functions by name, and the declarations outside them."""
    functions, outside = {}, ""
    while header := FUNCTION_HEADER.search(text):
        outside += text[: header.start()]
        text = text[header.end() :]
        if header["end"] == "{":
            end = closing_brace(text)
            functions[header["name"]] = Function(header, text[:end])
            text = text[end + 1 :]
    return functions, items(outside + text, ";")


def closing_brace(text):
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise UnsupportedPTX("a function body is never closed")


def items(text, separator=","):
    return [item.strip() for item in (text or "").split(separator) if item.strip()]


def constant(word):
    """An integer, or the bits of a floating-point literal."""
    return int(word[2:], 16) if word[:2] in ("0f", "0d") else int(word.rstrip("U"), 0)


class Parser:
    def __init__(self, functions):
        self.functions = functions
        self.register_numbers = itertools.count(DISCARD.number + 1)
        self.unresolved_branches = []

    def parse_kernel(self, function, declarations):
        limit = re.search(r"\.maxntid\s+(\d+)", function.header["directives"])
        self.program = Program(max_threads=limit and int(limit[1]))
        self.module_scope = ChainMap({**SPECIAL_REGISTERS, "_": DISCARD})
        for declaration in declarations + items(function.header["parameters"]):
            self.declare_variable(declaration, self.module_scope)
        self.parse_body(function.body, self.module_scope.new_child())
        for branch, label, scope in self.unresolved_branches:
            branch.target = scope[label]
        return self.program

    def parse_body(self, body, scope):
        for statement in STATEMENT.finditer(body):
            brace, label, text = statement.groups()
            if brace:
                scope = scope.new_child() if brace == "{" else scope.parents
            elif label:
                scope[label] = len(self.program.code)
            elif text.startswith(".reg"):
                self.declare_registers(text, scope)
            elif text.startswith("."):
                # Each thread has its own arguments to a call.
                self.declare_variable(text.replace(".param", ".local"), scope)
            else:
                self.parse_instruction(text, scope)
        scope["ret"] = len(self.program.code)

    def declare_registers(self, text, scope):
        kind, names = re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", text, re.S).groups()
        bits = 8 if kind == "pred" else int(re.search(r"\d+", kind)[0]) * (2 if "x2" in kind else 1)
        for name in items(names):
            stem, _, count = name.rstrip(">").partition("<")
            for suffix in range(int(count)) if count else [""]:
                scope[f"{stem}{suffix}"] = Register(next(self.register_numbers), bits)

    def declare_variable(self, text, scope):
        match = VARIABLE.fullmatch(text)
        if not match:
            raise UnsupportedPTX(f"unknown declaration: {text}")
        itemsize = int(match["bits"]) // 8
        length = 1 if match["length"] is None else int(match["length"] or 0)
        values = [constant(word) % 256**itemsize for word in WORD.findall(match["values"] or "")]
        variable = Variable(
            address=Register(next(self.register_numbers), 64),
            space=match["space"],
            size=itemsize * length,
            alignment=int(match["alignment"] or itemsize),
            contents=b"".join(value.to_bytes(itemsize, "little") for value in values),
        )
        scope[match["name"]] = variable
        self.program.variables.append(variable)

    def parse_instruction(self, text, scope):
        negated, guard, opcode, operands = INSTRUCTION.fullmatch(text).groups()
        guard, operands, code = guard and scope[guard], OPERAND.findall(operands), self.program.code
        if opcode in ("bra", "bra.uni", "ret"):
            code.append(Branch(guard, not negated))
            self.unresolved_branches.append((code[-1], operands[0] if operands else "ret", scope))
            return
        if guard:
            code.append(skip := Branch(guard, bool(negated)))
        if opcode in ("call", "call.uni"):
            self.inline_call(operands, scope)
        else:
            code.append(self.operation(text, opcode, operands, scope))
        if guard:
            skip.target = len(code)

    def inline_call(self, operands, scope):
        name = next(operand for operand in operands if operand[0] != "(")
        if name not in self.functions:
            raise UnsupportedPTX(f"call of {name}, which the module does not define")
        header, body = self.functions[name]
        declarations = items(header["results"]) + items(header["parameters"])
        formals = [VARIABLE.fullmatch(declaration)["name"] for declaration in declarations]
        actuals = [scope[word] for word in WORD.findall(" ".join(operands)) if word != name]
        self.parse_body(body, self.module_scope.new_child(dict(zip(formals, actuals, strict=True))))

    def operation(self, text, opcode, operands, scope):
        name, *modifiers = opcode.split(".")
        if "param" in modifiers:
            symbol = WORD.search(text, text.index("["))[0]
            opcode = opcode.replace("param", scope[symbol].space)
        results = [] if name in WITHOUT_RESULT or not operands else self.resolve(operands.pop(0), scope)
        operands = [value for operand in operands for value in self.resolve(operand, scope)]
        if name == "mov" and len(operands) > 1:
            opcode = f"pack.v{len(operands)}.{modifiers[0]}"
        if name == "mov" and len(results) > 1:
            opcode = f"unpack.v{len(results)}.{modifiers[0]}"
        if name in ("addc", "subc", "madc"):
            operands.append(CARRY)
        if "cc" in modifiers:
            results.append(CARRY)
        return Instruction(" ".join(text.split()), opcode, results, operands)

    def resolve(self, operand, scope):
        """The registers and constants in an operand. An address is always a base and an offset."""
        values = []
        for word in WORD.findall(operand):
            if word[0] in "-0123456789":
                values.append(constant(word))
            elif (value := scope.get(word)) is None:
                raise UnsupportedPTX(f"unknown operand: {word}")
            else:
                values.append(value.address if isinstance(value, Variable) else value)
        return [*values, 0][:2] if operand[0] == "[" else values
