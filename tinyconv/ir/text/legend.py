"""The key to the notation, which `dump(legend=True)` puts before the IR as comments."""

GRAPH = """\
%y: f32[1, 8, 6, 6] NHWC = op(%x)  a value, its dtype, its channels-first shape and its layout
order(0, 1, 2, 16 of 0)            a layout, outermost axis first; axis 0 is in blocks of 16
aligned, tail_padded               each pixel starts on a cache line; a vector may read past the end
by 'winograd F(4x4, 3x3)'          the convolution algorithm
kernel, in %y                      the result of a kernel; fused into the kernel of %y
fused_tile                         fused depth-first: computed one tile at a time
[n, o] += x[n, c] for c < 8        a formula for each element; the reduction axes follow `for`
let i0 = ...                       a name for a subexpression that the next lines repeat
layer %a, %b                       the layers of the source graph that the next values came from
h = size(typical=224)              a dynamic dimension, which each call gives, and its size hint
measure(%n, size=count)            makes a value the size `count`, which thus depends on the data
then:, otherwise:, body:           a region of a branch or a loop, which the node's operands enter
yield %a, result(%loop, number=0)  what a region gives; one of its node's results"""

LOOPS = """\
def conv1_direct_0(x: ..., y: ...) a kernel, named for its layer and algorithm; results come last
for sum.c in range(8) reducing     a reduction loop of the nest `sum`; its body calls it c
parallel, unrolled, vector         loops shared among a CPU's threads, unrolled or vectorised
block, warp, thread, matrix, async loops on a GPU's grid, its tensor cores or asynchronous copies
when flag[]:                       a branch on a run-time value, which is seldom taken
while lt(i[], n[]):                a loop on a run-time value
at = read(i[])                     a run-time value as a size; checked_read tests its range
t = scratch(...), register(...)    a buffer, until the end of the block; also shared and private
x[i, 8 :+8]                        a vector of 8 elements; in a condition, `lane` indexes them
splat8(x), shuffle(x, [1, 0])      one value broadcast to 8 lanes; the lanes at those positions
transpose(x, 8), add_lanes(x)      the transpose of a vector that holds 8 rows; the sum of the lanes
let i0 = ...                       a name for a subexpression that the next lines repeat
Plan(...)                          the planner's decisions for one loop nest
def main()                         where each value is stored, and the steps in order
heap[2]                            a block of memory that grows, for a size that depends on the data
count = read(%n), check            sets a size from the data; fails the call unless it holds"""


def legend(is_graph: bool) -> str:
    """Returns the key to the graph IR or to the loop IR, as lines of comment."""
    return "".join(f"# {line}\n" for line in (GRAPH if is_graph else LOOPS).splitlines())
