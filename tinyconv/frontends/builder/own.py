from tinyconv.frontends.builder.user_converters import (
    find_user_converter as find_user_converter,  # TEMPORARY
)

own_converter = find_user_converter  # TEMPORARY
