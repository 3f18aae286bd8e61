"""For each operator that can keep rows apart: when it does, and where the rows of its results are."""

import math
from collections.abc import Callable
from dataclasses import replace

from shardfit.train.tiling.rows import Operation, Piece, Rows, Total, Unusable, require

Rule = Callable[[Operation], Rows | list[Rows] | Total | Unusable]

RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
SPLITS = ("split", "split_with_sizes", "unsafe_split")
_PERMUTATIONS = ("t", "transpose", "permute")
# Beside those that torch tags as pointwise.
_ELEMENTWISE = (
    "_to_copy alias clone copy detach fill zero empty_like zeros_like ones_like full_like masked_fill where "
    "floor_divide rsub gelu silu mish elu celu relu leaky_relu hardtanh hardswish hardsigmoid softplus softshrink "
    "threshold _prelu_kernel gelu_backward silu_backward"
)
_ALONG_DIMENSIONS = (
    "sum mean prod var std var_mean std_mean norm linalg_vector_norm logsumexp amax amin aminmax max min argmax argmin "
    "any all _softmax _safe_softmax _log_softmax cumsum cumprod topk sort glu flip roll select unbind index_select"
)


def rule_for(operation: Operation, is_pointwise: bool) -> Rule:
    if any(isinstance(kind, Total) for _, kind in operation.operands):
        return _linear
    require(is_pointwise or operation.name in _RULES, f"runs {operation.name}")
    return _elementwise if is_pointwise else _RULES[operation.name]


def _elementwise(operation: Operation) -> Rows:
    ndim = len(operation.shapes[0])
    found = {_shifted(kind, ndim - tensor.ndim) for tensor, kind in operation.operands if kind is not None}
    require(len(found) == 1, "combines different rows")
    rows = found.pop()
    for tensor, kind in operation.operands:
        dim = rows.dim - ndim + tensor.ndim
        size = tensor.shape[dim] if dim >= 0 else 1
        require(size == (1 if kind is None else operation.shapes[0][rows.dim]), "depends on a row's position")
    return rows


def _shifted(rows: object, by: int) -> Rows:
    require(isinstance(rows, Rows), "computes with what depends on all rows")
    assert isinstance(rows, Rows)
    return replace(rows, dim=rows.dim + by)


def _reshape(operation: Operation) -> Rows:
    (tensor, rows), (shape,) = operation.only_rows(), operation.shapes
    require(math.prod(shape) == tensor.numel(), "views memory as another type")
    step = rows.inner * math.prod(tensor.shape[rows.dim + 1 :])  # from a row to the next, in row-major order
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    dims = [d for d, stride in enumerate(strides) if not step % stride and not shape[d] * stride % (step * rows.count)]
    require(dims, "spreads the rows over several dimensions")
    return replace(rows, dim=dims[0], inner=step // strides[dims[0]])


def _permute(operation: Operation) -> Rows:
    (tensor, rows), arguments = operation.only_rows(), operation.arguments
    order = [dim % tensor.ndim for dim in arguments.get("dims", range(tensor.ndim))]
    if operation.name != "permute":
        first, second = arguments.get("dim0", 0), arguments.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return replace(rows, dim=order.index(rows.dim))


def _dimensions(operation: Operation, ndim: int) -> list[int]:
    """Those along which the operator works. To name none is to name all."""
    dims = operation.arguments.get("dim", operation.arguments.get("dims"))
    return [dim % ndim for dim in ([dims] if isinstance(dims, int) else dims or range(ndim))]


def _along_dimensions(operation: Operation) -> Rows | Total | Unusable:
    tensor, rows = operation.only_rows()
    dims = _dimensions(operation, tensor.ndim)
    if rows.dim in dims:
        if operation.name == "select":
            return Unusable()
        require(operation.in_backward and operation.name == "sum" and rows.order is None, "works across rows")
        return Total()
    is_reduced = len(operation.shapes[0]) < tensor.ndim
    return _shifted(rows, -sum(dim < rows.dim for dim in dims)) if is_reduced else rows


def _slice(operation: Operation) -> Rows:
    tensor, rows = operation.only_rows()
    require(operation.shapes[0][rows.dim] == tensor.shape[rows.dim], "takes some of the rows")
    return rows


def _split(operation: Operation) -> Rows | list[Rows]:
    tensor, rows = operation.only_rows()
    if _dimensions(operation, tensor.ndim) != [rows.dim] or len(operation.shapes) == 1:
        return rows
    sizes = tuple(shape[rows.dim] for shape in operation.shapes)
    require(all(sizes), "makes an empty piece")
    return [Rows(rows.dim, size, order=Piece(rows, sizes, number)) for number, size in enumerate(sizes)]


def _same_rows(operation: Operation) -> Rows:
    """For an operator whose operands all have rows, as `gather` and `stack`."""
    found = {(_shifted(kind, 0), tensor.shape[kind.dim]) for tensor, kind in operation.operands}
    require(len(found) == 1, "combines different rows")
    rows, _ = found.pop()
    (dim,) = _dimensions(operation, len(operation.shapes[0]))
    if operation.name == "stack":
        return _shifted(rows, dim <= rows.dim)
    require(dim != rows.dim, "works across rows")
    return rows


def _concatenate(operation: Operation) -> Rows:
    kinds = [_shifted(kind, 0) for _, kind in operation.operands]
    (dim,), piece = _dimensions(operation, len(operation.shapes[0])), kinds[0].order
    if dim != kinds[0].dim or not isinstance(piece, Piece):
        return kinds[0] if len(kinds) == 1 else _same_rows(operation)
    pieces = [Rows(dim, size, order=replace(piece, number=number)) for number, size in enumerate(piece.sizes)]
    require(kinds == pieces and operation.shapes[0][dim] == sum(piece.sizes), "joins other pieces than it has cut")
    return replace(piece.whole, dim=dim)


def _on_last_dimensions(count: Callable[[Operation], int]) -> Rule:
    def rule(operation: Operation) -> Rows:
        tensor, rows = operation.only_rows()
        require(rows.dim < tensor.ndim - count(operation), "works across rows")
        return rows

    return rule


def _product(operation: Operation) -> Rows | Total:
    *added, (left, of_left), (right, of_right) = operation.operands
    batch, last = left.ndim - 2, left.ndim - 1
    kinds = [_shifted(kind, 0) for kind in (of_left, of_right) if kind is not None]
    if operation.in_backward and len(kinds) == 2 and of_left.dim == last and not added:
        require(of_left == _shifted(of_right, 1) and of_right.order is None, "combines different rows")
        return Total()
    if len(kinds) == 2:
        require(of_left == of_right and of_left.dim < batch, "multiplies rows with each other")
    else:
        require(kinds and kinds[0].dim == (batch if of_right is None else last), "works across rows")
    for tensor, kind in added:
        dim = kinds[0].dim - right.ndim + tensor.ndim
        is_same = dim < 0 or tensor.shape[dim] == 1 if kind is None else kind == replace(kinds[0], dim=dim)
        require(is_same, "depends on a row's position")
    return kinds[0]


def _look_up(operation: Operation) -> Rows:
    """Each row picks entries of a table."""
    (_, of_table), (_, rows), *others = operation.operands
    arguments = operation.arguments
    is_by_first_dimension = operation.name == "embedding" or len(arguments["indices"]) == 1
    is_mask = not operation.operands[1][0].dtype.is_signed
    has_own_gradient = arguments.get("sparse") or arguments.get("scale_grad_by_freq")
    require(of_table is None and is_by_first_dimension and not (others or is_mask or has_own_gradient), "indexes rows")
    return _shifted(rows, 0)


def _linear(operation: Operation) -> Total:
    """What may be done to each tile's sum in place of the whole."""
    kinds = [kind for _, kind in operation.operands]
    if operation.name in ("add", "sub"):
        require(kinds == [Total(), Total()], "adds to a gradient")
    elif operation.name == "mul":
        require(sum(kind is not None for kind in kinds) == 1, "multiplies gradients")
    else:
        names = (*RESHAPES, *_PERMUTATIONS, "_to_copy", "alias", "clone", "detach", "div", "neg", "sum")
        is_rounded = operation.arguments.get("rounding_mode")
        require(operation.name in names and not any(kinds[1:]) and not is_rounded, "changes a weight's gradient")
    return Total()


_RULES: dict[str, Rule] = {
    **dict.fromkeys((*_ELEMENTWISE.split(), "expand"), _elementwise),
    **dict.fromkeys(_ALONG_DIMENSIONS.split(), _along_dimensions),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(_PERMUTATIONS, _permute),
    **dict.fromkeys(SPLITS, _split),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "stack"), _same_rows),
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _product),
    **dict.fromkeys(("embedding", "index"), _look_up),
    **dict.fromkeys(
        ("native_layer_norm", "_fused_rms_norm"),
        _on_last_dimensions(lambda operation: len(operation.arguments["normalized_shape"])),
    ),
    **dict.fromkeys(("bitsandbytes::gemm_4bit", "bitsandbytes::gemv_4bit"), _on_last_dimensions(lambda _: 1)),
    "constant_pad_nd": _on_last_dimensions(lambda operation: len(operation.arguments["pad"]) // 2),
    "slice": _slice,
    "cat": _concatenate,
}
