"""Judges single kernels, with NumPy alone: python examples/one_kernel.py"""

from typing import Any

import numpy as np
import ulpgate


def my_linear(x: Any, weight: Any) -> Any:
    with np.errstate(all="ignore"):
        return (x.astype(np.float32) @ weight.astype(np.float32).T).astype(np.float16)


def main() -> None:
    random = np.random.default_rng(0)
    x = random.standard_normal((16, 1280)).astype(np.float16)
    weight = (random.standard_normal((64, 1280)) / 36).astype(np.float16)

    print(ulpgate.assert_conforms("linear", my_linear(x, weight), x, weight))
    print(ulpgate.check_kernel("linear", my_linear, dtype=np.float16))

    # Split-K with 16-bit partial sums is off by about one ULP, which a tolerance would pass.
    parts = [my_linear(x[:, k : k + 320], weight[:, k : k + 320]) for k in range(0, 1280, 320)]
    try:
        ulpgate.assert_conforms(
            "linear", np.sum(parts, axis=0, dtype=np.float32).astype(np.float16), x, weight
        )
    except ulpgate.ConformanceError as error:
        print(error)


if __name__ == "__main__":
    main()
