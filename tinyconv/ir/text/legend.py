"""What the notation of a dump means."""

GRAPH = """\
%y: f32[1, 8, 6, 6] NHWC = op(%x)  a value, its dtype, its channels-first shape and how it is stored
order(0, 1, 2, 16 of 0)            axes from the outermost; the last is a block of 16 of axis 0
aligned, tail_padded               each pixel starts on a cache line; a vector may read past the end
by 'winograd F(4x4, 3x3)'          the algorithm
kernel, in %y, band                ends a kernel; is inside that one; is made a box at a time
[n, o] += x[n, c] for c < 8        a formula: each element, as a sum over the axes after `for`
let i0 = ...                       a name for what the next lines repeat
layer %a, %b                       the layers that the next values came from
h = size(typical=224)              a size that each call gives"""

LOOPS = """\
def conv1_direct_0(x: ..., y: ...) a kernel, named for its layer and algorithm; it writes the last
for sum.c in range(8) reducing     a loop of the nest `sum`, called c inside; its steps add up
parallel, unrolled, vector         steps for a CPU's threads; written out; a vector's lanes
block, warp, thread, matrix, async a GPU's grid, tensor cores and copies
when flag[]:                       a branch on a value, which is seldom taken
t = scratch(...), register(...)    a buffer, until the end of the block; also shared and private
x[i, 8 :+8]                        a vector of 8 elements; `lane` counts them in a condition
splat8(x), shuffle(x, [1, 0])      one value in 8 lanes; the lanes at those places
transpose(x, 8), add_lanes(x)      a matrix of 8 rows, turned; the sum of the lanes
let i0 = ...                       a name for what the next lines repeat
Plan(...)                          what the scheduler was told of one nest
def main()                         where each value lies, and the calls in order"""


def legend(is_graph: bool) -> str:
    return "".join(f"# {line}\n" for line in (GRAPH if is_graph else LOOPS).splitlines())
