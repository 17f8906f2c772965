"""Back ends. They spell the loop IR in another language and decide nothing."""
