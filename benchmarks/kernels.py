"""For each network, the share of the multiply-add peak that it reaches on the products it does.

    python benchmarks/kernels.py [NAME ...]

With names, of networks or layers, it also prints their profiles.
"""

import sys
import warnings
from functools import partial

from networks import NETWORKS, ZOO, build
from race import WORKLOADS, time_calls

import tinyconv as tc
from tinyconv.runtime.peak import multiply_add_loop


def main(names):
    warnings.filterwarnings("ignore")
    for name in names or NETWORKS | ZOO:
        network, x = build(*WORKLOADS[name])
        program = tc.compile(graph := tc.from_torch(network, x), threads=2)
        spin, operations = multiply_add_loop(program.target, "float32")
        ms = time_calls({"peak": spin, "call": partial(program, x.numpy())})
        profile, peak = program.profile(x), operations / ms["peak"] / 1e6
        if names:
            print(profile)
        print(
            f"{name:16} {profile.multiply_adds / 1e6:6.0f} M multiply-adds, "
            f"{profile.multiply_adds / tc.summary(graph).multiply_adds:4.0%} of the definition's, "
            f"at {2 * profile.multiply_adds / ms['call'] / 1e6 / peak:.0%} of {peak:.0f} GFLOP/s; "
            f"its kernels add up to {profile.kernel_seconds / profile.call_seconds:.2f} of a call"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
