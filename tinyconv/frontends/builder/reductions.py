from tinyconv.frontends.builder.matrices import matmul as matmul  # TEMPORARY
from tinyconv.frontends.builder.matrices import (
    scaled_dot_product_attention as scaled_dot_product_attention,  # TEMPORARY
)
from tinyconv.frontends.builder.normalization import (
    batch_statistics as batch_statistics,  # TEMPORARY
)
from tinyconv.frontends.builder.normalization import (
    divide_by_neighbours as divide_by_neighbours,  # TEMPORARY
)
from tinyconv.frontends.builder.normalization import group_norm as group_norm  # TEMPORARY
from tinyconv.frontends.builder.normalization import instance_norm as instance_norm  # TEMPORARY
from tinyconv.frontends.builder.normalization import layer_norm as layer_norm  # TEMPORARY
from tinyconv.frontends.builder.normalization import (
    local_response_norm as local_response_norm,  # TEMPORARY
)
from tinyconv.frontends.builder.normalization import log_softmax as log_softmax  # TEMPORARY
from tinyconv.frontends.builder.normalization import softmax as softmax  # TEMPORARY
from tinyconv.frontends.builder.reducing import amax as amax  # TEMPORARY
from tinyconv.frontends.builder.reducing import amin as amin  # TEMPORARY
from tinyconv.frontends.builder.reducing import argmax as argmax  # TEMPORARY
from tinyconv.frontends.builder.reducing import argmin as argmin  # TEMPORARY
from tinyconv.frontends.builder.reducing import first_extreme as first_extreme  # TEMPORARY
from tinyconv.frontends.builder.reducing import mean as mean  # TEMPORARY
from tinyconv.frontends.builder.reducing import moments as moments  # TEMPORARY
from tinyconv.frontends.builder.reducing import std as std  # TEMPORARY
from tinyconv.frontends.builder.reducing import sum as sum  # TEMPORARY
from tinyconv.frontends.builder.reducing import var as var  # TEMPORARY
from tinyconv.frontends.builder.reducing import vector_norm as vector_norm  # TEMPORARY
