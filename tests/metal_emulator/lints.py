"""What clang accepts and Metal does not, found in the syntax tree.

The tree includes template instances, so it shows `T sum = 0.0f` with T = bfloat; warnings do not.
"""

import re

from .errors import CompileError, describe_line

LINTS = [
    (r"ImplicitCastExpr.*__bf16' <FloatingCast>$", "implicit conversion to bfloat"),
    (
        r"ImplicitCastExpr.*half' <FloatingCast>\n.*__bf16'",
        "implicit conversion from bfloat to half",
    ),
    (
        r"(?:Var|Field)Decl.* (?!used )[a-zA-Z_]\w* '(?:const )?__generic [^'(]*[*&]",
        "pointer or reference without an address space",
    ),
    (
        r"BinaryOperator.*ext_vector_type.*'(?:[<>]=?|[=!]=)'$",
        "vector comparison (true is -1 here, 1 in Metal)",
    ),
    (r"GotoStmt", "Metal has no goto"),
    (
        r"CompoundLiteralExpr.*ext_vector_type",
        "(float4)(a, b, ...) is a comma expression in Metal",
    ),
    (r"LambdaExpr.*lambda at (?:source|header):", "lambdas need Metal 3.2 (macOS 15)"),
    (r"(?:Var|Field)Decl.*'[^']*long (?:long|double)", "Metal has no long long or long double"),
]


def check(tree: str) -> None:
    """Raise for the first lint that matches the output of clang's -ast-dump."""
    for pattern, message in LINTS:
        if hit := re.search(pattern, tree, re.MULTILINE):
            # The dump prints a line number only when it changes.
            lines = re.findall(r":(\d+):\d+", tree[: hit.end()])
            raise CompileError(f"{describe_line(int(lines[-1]))}: {message}")
