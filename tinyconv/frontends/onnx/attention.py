"""Converts ONNX's Attention. The plain form is built here, and its body gives the others."""

from __future__ import annotations

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder import matrices
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.onnx.call import NeedsBodyError, OnnxCall, converts

# In the plain form, the other attributes are switched off, which 0 or -1 means.
PLAIN_ATTRIBUTES = {
    "is_causal",
    "scale",
    "q_num_heads",
    "kv_num_heads",
    "qk_matmul_output_mode",
    "softmax_precision",
}
SETTLED_OPSET = 25  # Within the opsets before it, releases of ONNX changed what some forms mean.


def _disputed_form(call: OnnxCall) -> str | None:
    """Names what the node does that has had two meanings, if anything."""
    if call[0].ndim == 4:
        query_heads, key_heads = call[0].shape[1], call[1].shape[1]
    else:
        query_heads, key_heads = call.need("q_num_heads"), call.need("kv_num_heads")
    is_causal = call.get("is_causal")
    if key_heads not in (1, query_heads):
        return "groups of query heads"
    if any(call.node.output[3:]) and call.get("qk_matmul_output_mode") in (1, 2):
        return "a qk_matmul_output_mode of 1 or 2"
    if call.get("softcap") and (is_causal or call[3] is not None or call[6] is not None):
        return "a softcap beside a mask"
    if is_causal and (call[4] is not None or call[6] is not None):
        return "is_causal beside a cache"
    return None


@converts("Attention")
def _attention(call: OnnxCall) -> Value:
    if call.opset < SETTLED_OPSET and (form := _disputed_form(call)):
        raise UnsupportedError(
            f"releases of ONNX disagree on what it computes with {form} in opset {call.opset}; "
            f"give the model opset {SETTLED_OPSET} or later, for the present meaning"
        )
    query, key, value, mask = (call[position] for position in range(4))
    uses_other_attribute = any(
        attribute.name not in PLAIN_ATTRIBUTES and (attribute.i or attribute.f) not in (0, -1)
        for attribute in call.node.attribute
    )
    has_window = max(call.get(f"{side}_window_size", -1) for side in ("left", "right")) >= 0
    has_short_mask = mask is not None and mask.shape[-1] != key.shape[-2]
    has_plain_heads = query.ndim == 4 and query.shape[1] == key.shape[1]
    has_more = any(call.node.input[4:]) or any(call.node.output[1:])
    if uses_other_attribute or has_window or has_short_mask or has_more or not has_plain_heads:
        raise NeedsBodyError("it is no plain attention on (batch, heads, length, size)")
    return matrices.scaled_dot_product_attention(
        call.x, key, value, mask, is_causal=bool(call.get("is_causal")), scale=call.get("scale")
    )
