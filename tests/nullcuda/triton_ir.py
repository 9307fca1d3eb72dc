"""Gives Triton programs their values, by translating the IR that Triton's compiler made of them into C.

So no second version of any program is kept, and the arguments are those that Triton's real launcher passed. Triton's
own interpreter cannot serve here: it is hundreds of times too slow for a whole job, and it needs Python's lock on the
device's thread. test_triton.py runs the same cases in that interpreter.

Every value becomes a C array, a scalar one of length 1. An operation that is not known here raises, with its line.
"""

import ctypes
import math
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

C_TYPES = {"i1": "_Bool", "i8": "int8_t", "i32": "int32_t", "i64": "int64_t", "f32": "float", "f64": "double"}
C_TYPES["bf16"] = "uint16_t"  # its bits: the programs only load, store and convert it
SIZES = {"i1": "1", "i8": "1", "i32": "4", "i64": "8", "f32": "4", "f64": "8"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
CONSTANTS = {"true": "1", "false": "0", "0xFF800000": "-INFINITY", "0x7F800000": "INFINITY"}
ELEMENTWISE = {
    **dict.fromkeys(("arith.addi", "arith.addf", "tt.addptr"), "{} + {}"),
    **dict.fromkeys(("arith.subi", "arith.subf"), "{} - {}"),
    **dict.fromkeys(("arith.muli", "arith.mulf"), "{} * {}"),
    **dict.fromkeys(("arith.divsi", "arith.divf", "tt.precise_divf"), "{} / {}"),
    **dict.fromkeys(("arith.extui", "arith.uitofp", "tt.reshape"), "{}"),
    **{"arith.remsi": "{} % {}", "arith.xori": "{} ^ {}", "math.absf": "fabs({})", "tt.precise_sqrt": "sqrt({})"},
    **{"arith.maxnumf": "fmax({}, {})", "math.fma": "fma({}, {}, {})", "math.rsqrt": "1 / sqrt({})"},
    **dict.fromkeys(("arith.extsi", "arith.trunci", "arith.extf", "arith.truncf", "arith.sitofp"), "{}"),
    **{"arith.andi": "{} & {}", "arith.ori": "{} | {}", "arith.negf": "-{}", "arith.select": "{} ? {} : {}"},
    **{"math.exp": "exp({})", "math.log": "log({})", "math.sqrt": "sqrt({})"},
    **{"tt.splat": "{}", "tt.expand_dims": "{}", "tt.bitcast": "(void*){}"},
}
VALUE = r"%[\w$.-]+(?:#\d+)?"
TYPE = r"tensor<(?:\d+x)+(?:!tt\.ptr<\w+>|\w+)>|!tt\.ptr<\w+>|\b(?:i|f|bf)\d+\b"
PROGRAM = """
#include <math.h>
#include <stdint.h>
#include <string.h>
#define rsqrtf(x) (1 / sqrtf(x))
static float widened(uint16_t half) {{
  return (union {{ uint32_t bits; float value; }}){{(uint32_t)half << 16}}.value;
}}
static uint16_t narrowed(float value) {{
  uint32_t bits = (union {{ float value; uint32_t bits; }}){{value}}.bits;
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}}
#define EACH(count) for (int i = 0; i < count; i++)
#define TOUCH(site, p) (low[site] = low[site] && low[site] < (char*)(p) ? low[site] : (char*)(p), \\
                        high[site] = high[site] > (char*)((p) + 1) ? high[site] : (char*)((p) + 1), p)
void program(unsigned* grid, uint64_t* arguments, void (*touch)(void*, char*, char*, int), void* spans) {{
  char *low[{sites}] = {{0}}, *high[{sites}] = {{0}};
  int written[] = {{{written}}}, id[3];
  for (id[0] = 0; id[0] < grid[0]; id[0]++) for (id[1] = 0; id[1] < grid[1]; id[1]++)
  for (id[2] = 0; id[2] < grid[2]; id[2]++) {{
{body}
  }}
  EACH({sites}) if (low[i]) touch(spans, low[i], high[i], written[i]);
}}
"""


class Value(NamedTuple):
    name: str  # in C
    shape: tuple[int, ...]
    element: str  # its C type

    @property
    def size(self):
        return math.prod(self.shape)

    def __format__(self, _):
        """The element for the index `i` of a loop."""
        return f"{self.name}[{'i' if self.size > 1 else 0}]"


class Translator:
    def __init__(self, ir):
        lines = [re.sub(r" loc\(.*\)$", "", line.strip()) for line in ir.splitlines()]
        self._lines = iter([line for line in lines if line and not line.startswith(("#loc", "module"))])
        self._values, self._code, self._written, self.kinds = {}, [], [], ""
        for n, (name, kind) in enumerate(re.findall(rf"({VALUE}): ({TYPE})", next(self._lines))):
            value = self._declare(name, kind)
            self._code.append(f"memcpy({value.name}, arguments + {n}, sizeof {value.name});")
            self.kinds += SIZES.get(kind, "p")
        self._block()

    def source(self):
        written = ", ".join(str(int(flag)) for flag in self._written)
        return PROGRAM.format(sites=len(self._written), written=written, body="\n".join(self._code))

    def _declare(self, name, kind):
        shape = tuple(map(int, re.findall(r"(\d+)x", kind)))
        element = C_TYPES[re.findall(r"(?:bf|i|f)\d+", kind)[-1]] + "*" * ("ptr" in kind)
        return self._like(name, Value("", shape, element))

    def _like(self, name, other):
        value = self._values[name] = other._replace(name=f"v{len(self._code)}")
        self._code.append(f"{value.element} {value.name}[{value.size}];")
        return value

    def _fill(self, value, expression):
        self._code.append(f"EACH({value.size}) {value} = {expression};")
        return value

    def _assign(self, targets, sources):
        copies = [self._fill(self._like(None, source), f"{source}") for source in sources]  # they may be swapped
        for target, copy in zip(targets, copies):
            self._fill(target, f"{copy}")

    def _site(self, pointers, written):
        self._written.append(written)
        return f"*TOUCH({len(self._written) - 1}, {pointers})"

    def _block(self):
        """Translate up to the closing brace, and return what the block yields."""
        yielded = []
        while not (line := next(self._lines)).startswith("}"):
            result, operation, rest = re.match(rf'(?:({VALUE})(?::\d+)? = )?"?([\w.]+)"?(.*)', line).groups()
            if operation in ("scf.for", "scf.while"):
                self._loop(result, operation, rest)
                continue
            operands = [self._values[name] for name in re.findall(VALUE, rest)]
            if operation in ("scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return", "tt.return"):
                yielded = operands
            elif operation == "tt.store":
                pointers, value, *mask = operands
                condition = f"if ({mask[0]}) " if mask else ""
                self._code.append(f"EACH({pointers.size}) {condition}{self._site(pointers, True)} = {value};")
            elif operation == "tt.scan":
                self._scan(result, *operands)
            elif operation == "tt.reduce":
                self._reduce(result, operands, int(re.search(r"axis = (\d)", rest)[1]))
            else:
                self._operation(result, operation, rest, operands)
        return yielded

    def _operation(self, result, operation, rest, operands):
        if operation == "tt.load":
            pointers, *mask = operands
            loaded = self._site(pointers, False)
            value = self._like(result, pointers._replace(element=pointers.element[:-1]))
            self._fill(value, f"{mask[0]} ? {loaded} : {mask[1] if mask[1:] else 0}" if mask else loaded)
        elif operation in ("arith.cmpi", "arith.cmpf"):
            sign = COMPARISONS[rest.split(",")[0][-2:]]
            self._fill(self._like(result, operands[0]._replace(element="_Bool")), f"{operands[0]} {sign} {operands[1]}")
        elif operation == "tt.addptr":
            self._fill(self._like(result, operands[0]), ELEMENTWISE[operation].format(*operands))
        else:
            value = self._declare(result, (re.findall(TYPE, rest) or ["i1"])[-1])
            self._fill(value, self._expression(operation, rest, operands, value))
            if operation == "tt.dot":
                self._add_product(value, *operands[:2])

    def _expression(self, operation, rest, operands, value):
        if operation in ("arith.extf", "arith.truncf") and "bf16" in rest:
            return f"{'widened' if operation == 'arith.extf' else 'narrowed'}({operands[0]})"
        if operation == "tt.trans":
            rows, columns = value.shape
            return f"{operands[0].name}[i % {columns} * {rows} + i / {columns}]"
        if operation in ELEMENTWISE:
            return ELEMENTWISE[operation].format(*operands)
        if operation == "arith.constant":
            number = re.search(r"(?:dense<)?([\w.+-]+)", rest)[1]
            return CONSTANTS.get(number, number)
        if operation == "tt.extern_elementwise":  # of libdevice, whose names are those of C
            return re.search(r"__nv_(\w+)", rest)[1] + f"({', '.join(map(format, operands))})"
        if operation == "tt.make_range":
            return "i + " + re.search(r"start = (\d+)", rest)[1]
        if operation in ("tt.get_program_id", "tt.get_num_programs"):
            return f"{'id' if operation.endswith('id') else 'grid'}[{'xyz'.index(rest.split()[0])}]"
        if operation == "tt.broadcast" and len(value.shape) <= 2:
            (rows, columns), width = (1, *operands[0].shape)[-2:], value.shape[-1]
            return f"{operands[0].name}[i / {width} % {rows} * {columns} + i % {columns}]"
        if operation == "tt.dot":
            return f"{operands[2]}"
        raise ValueError(f"the null device cannot translate `{operation}{rest}`; add it to {__file__}")

    def _add_product(self, total, left, right):
        (rows, inner), columns = left.shape, right.shape[1]
        self._code.append(
            f"for (int r = 0; r < {rows}; r++) for (int k = 0; k < {inner}; k++) EACH({columns}) "
            f"{total.name}[r * {columns} + i] += {left.name}[r * {inner} + k] * {right.name}[k * {columns} + i];"
        )

    def _reduce(self, result, sources, axis):
        """The first element along the axis starts each total, and the operation's own block adds each further one."""
        if len(sources[0].shape) > 2:
            raise ValueError(f"the null device reduces only vectors and matrices; extend {__file__}")
        shape = sources[0].shape
        length, left = shape[axis], shape[:axis] + shape[axis + 1 :]
        place = f"r * {length} + k" if axis == len(shape) - 1 else f"k * {shape[1]} + r"
        totals = [self._like(None, source._replace(shape=left)) for source in sources]
        names = re.findall(rf"({VALUE}):", next(self._lines))
        both = [self._like(name, source._replace(shape=())) for name, source in zip(names, sources * 2)]
        so_far, following = both[: len(sources)], both[len(sources) :]
        self._code.append(f"for (int r = 0; r < {totals[0].size}; r++) for (int k = 0; k < {length}; k++) {{")
        for first, second, source in zip(so_far, following, sources):
            self._code.append(f"*(k ? {second.name} : {first.name}) = {source.name}[{place}];")
        self._code.append("if (k) {")
        self._assign(so_far, self._block())
        self._code += ["}", *(f"{total.name}[r] = {first};" for total, first in zip(totals, so_far)), "}"]
        self._values.update({f"{result}#{n}": total for n, total in enumerate(totals)} | {result: totals[0]})

    def _scan(self, result, source):
        """Of one vector."""
        totals = self._like(result, source)
        names = re.findall(rf"({VALUE}):", next(self._lines))
        so_far, following = (self._like(name, source._replace(shape=())) for name in names)
        self._code.append(f"{totals.name}[0] = {source.name}[0]; for (int k = 1; k < {source.size}; k++) {{")
        self._code.append(f"{so_far} = {totals.name}[k - 1]; {following} = {source.name}[k];")
        (total,) = self._block()
        self._code.append(f"{totals.name}[k] = {total}; }}")

    def _loop(self, result, operation, rest):
        assignments = [(name, self._values[start]) for name, start in re.findall(rf"({VALUE}) = ({VALUE})", rest)]
        carried = [self._fill(self._like(name, start), f"{start}") for name, start in assignments]
        if operation == "scf.for":
            counter, *carried = carried
            end, step = (self._values[name] for name in re.search(rf"to ({VALUE}) step ({VALUE})", rest).groups())
            self._code.append(f"for (; {counter} < {end}; {counter} += {step}) {{")
            self._assign(carried, self._block())
            results = carried
        else:
            kinds = re.findall(TYPE, rest.partition("->")[2])
            results = [self._declare(None, kind) for kind in kinds]
            self._code.append("while (1) {")
            condition, *passed = self._block()
            self._assign(results, passed)
            self._code.append(f"if (!{condition}) break;")
            if results:
                self._values.update(zip(re.findall(rf"({VALUE}):", next(self._lines)), results))
            self._assign(carried, self._block())
        self._code.append("}")
        self._values.update({f"{result}#{n}": value for n, value in enumerate(results)})
        self._values[result] = results[0] if results else None


def _give_values(module, function, name, files, digest):
    """Triton calls this when it has loaded a program. The C library is kept beside the IR, in Triton's cache."""
    driver = ctypes.CDLL("libcuda.so.1")
    if driver.nullcuda_is_in_operator():  # one of torch's own, whose operator gets its values as a whole
        return
    ir = Path(files[f"{name}.ttir"])
    translator = Translator(ir.read_text())
    library, source = ir.with_suffix(f".{Path(__file__).stat().st_mtime_ns}.so"), translator.source()
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        command = [
            "gcc",
            "-O1",
            "-ftree-vectorize",
            "-fexceptions",
            "-shared",
            "-fPIC",
            "-xc",
            "-",
            "-lm",
            "-o",
            partial,
        ]
        subprocess.run(command, input=source, text=True, check=True, timeout=120)
        partial.replace(library)
    driver.nullcuda_set_program(ctypes.c_void_p(function), ctypes.CDLL(str(library)).program, translator.kinds.encode())


def attach():
    try:
        from triton import knobs
    except ImportError:
        return
    knobs.runtime.kernel_load_end_hook.add(_give_values)
