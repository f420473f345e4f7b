"""An operator task: a matrix product whose blocks nobody has tuned. Its arguments come from the self-test."""

import torch
import triton
import triton.language as tl


@triton.jit
def matmul_kernel(a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows * K + inner[None, :], mask=(rows < M) & (inner[None, :] < K), other=0.0)
        right = tl.load(b + inner[:, None] * N + columns, mask=(inner[:, None] < K) & (columns < N), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + rows * N + columns, total, mask=(rows < M) & (columns < N))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)

    def grid(meta):
        return triton.cdiv(m, meta["BLOCK_M"]), triton.cdiv(n, meta["BLOCK_N"])

    matmul_kernel[grid](a.contiguous(), b.contiguous(), c, m, n, k, BLOCK_M=16, BLOCK_N=16, BLOCK_K=16)
    return c


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        import kopt.hw.cpu

        kopt.hw.cpu.activate()
    for size in (100, 1024):
        a, b = torch.randn(size, size, device=device), torch.randn(size, size, device=device)
        torch.testing.assert_close(matmul(a, b), a @ b, atol=1e-3, rtol=1e-3)
    print("matmul agrees with torch")
