from tinyconv.frontends.builder.user_converters import user_converter as user_converter  # TEMPORARY

own_converter = user_converter  # TEMPORARY
