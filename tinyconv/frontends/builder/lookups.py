from tinyconv.frontends.builder.gathering import DATA_DEPENDENT as DATA_DEPENDENT  # TEMPORARY
from tinyconv.frontends.builder.gathering import gather_along as gather_along  # TEMPORARY
from tinyconv.frontends.builder.gathering import gather_axes as gather_axes  # TEMPORARY
from tinyconv.frontends.builder.sorting import topk as topk  # TEMPORARY

along = gather_along  # TEMPORARY
pick = gather_axes  # TEMPORARY
