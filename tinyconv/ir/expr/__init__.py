"""Value expressions, which the formulas of ops and the loop IR share.

    exp(x[n, c] * w[c])    is    Apply("exp", (Apply("mul", (Load(x, ...), Load(w, ...))),))

An expression is an immutable tree that computes a scalar or a vector. Its subscripts are not
expressions but `Index`es, which are affine and can be reasoned about. nodes.py defines the trees,
and traversal.py walks and rewrites them.
"""

from tinyconv.ir.expr.nodes import CACHE_LINE as CACHE_LINE
from tinyconv.ir.expr.nodes import OPERATORS as OPERATORS
from tinyconv.ir.expr.nodes import ROUNDING as ROUNDING
from tinyconv.ir.expr.nodes import TAIL_PADDING as TAIL_PADDING
from tinyconv.ir.expr.nodes import Apply as Apply
from tinyconv.ir.expr.nodes import Buffer as Buffer
from tinyconv.ir.expr.nodes import Const as Const
from tinyconv.ir.expr.nodes import Convert as Convert
from tinyconv.ir.expr.nodes import Dot as Dot
from tinyconv.ir.expr.nodes import Expr as Expr
from tinyconv.ir.expr.nodes import FunctionName as FunctionName
from tinyconv.ir.expr.nodes import IndirectLoad as IndirectLoad
from tinyconv.ir.expr.nodes import Load as Load
from tinyconv.ir.expr.nodes import ReduceLanes as ReduceLanes
from tinyconv.ir.expr.nodes import Scope as Scope
from tinyconv.ir.expr.nodes import Select as Select
from tinyconv.ir.expr.nodes import Shuffle as Shuffle
from tinyconv.ir.expr.nodes import apply as apply
from tinyconv.ir.expr.nodes import broadcast as broadcast
from tinyconv.ir.expr.nodes import lane_of as lane_of
from tinyconv.ir.expr.nodes import number as number
from tinyconv.ir.expr.nodes import rounds as rounds
from tinyconv.ir.expr.nodes import select as select
from tinyconv.ir.expr.nodes import transposed as transposed
from tinyconv.ir.expr.nodes import widened as widened
from tinyconv.ir.expr.traversal import all_reads as all_reads
from tinyconv.ir.expr.traversal import gathers as gathers
from tinyconv.ir.expr.traversal import loads as loads
from tinyconv.ir.expr.traversal import map_children as map_children
from tinyconv.ir.expr.traversal import map_loads as map_loads
from tinyconv.ir.expr.traversal import replaced as replaced
from tinyconv.ir.expr.traversal import rewrite_indices as rewrite_indices
from tinyconv.ir.expr.traversal import subexpressions as subexpressions
from tinyconv.ir.expr.traversal import substitute as substitute
from tinyconv.ir.expr.traversal import unconditional as unconditional
