from tinyconv.runtime.cpu.shape_function import REMEMBERED_SIZES as REMEMBERED_SIZES  # TEMPORARY
