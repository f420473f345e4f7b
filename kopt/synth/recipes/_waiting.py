"""Source text for programs that wait for each other on a GPU.

A value is its own signal: mailboxes start as all ones, which no sender ever writes, and readers poll until no such
word is left. That takes one trip to L2 each way, and no fence. Patience counts polls, not time, so it does not run
out while another process has the card. Launches are cooperative: the driver refuses one unless all its programs fit.
"""

WAITING = '''\
@triton.jit
def _as_message(x):
    return tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000)


@triton.jit
def _receive(mailbox, mask, patience):
    """Waits for these words. A wait that gives up leaves no patience, so later ones end at once.

    The tile must hold at least four words a thread. Threads that shared a word could each see it at another time.
    """
    words = tl.full(mailbox.shape, -1, tl.int32)
    left = patience
    waiting = True
    while waiting:
        words = tl.load(mailbox, mask=mask, other=0, volatile=True)
        left -= 1
        waiting = (tl.max(words.to(tl.uint32, bitcast=True)) == 0xFFFFFFFF) & (left > 0)
    return words.to(tl.float32, bitcast=True), tl.where(left > 0, patience, 0)


def _mailboxes(length, device):
    """The last word turns to zero if a wait gives up."""
    return torch.full((length + 1,), -1, dtype=torch.int32, device=device)


def _check_waits(mailboxes):
    torch._assert_async(mailboxes[-1], "a kernel gave up waiting for another of its programs")
'''

RESIDENCY = '''\
def _resident_programs(kernel, arguments, options):
    """How many programs of this kernel the device can hold at once."""
    device = arguments[0].device
    known = kernel.__dict__.setdefault("resident_programs", {})
    key = (device, *options.items(), *(each.data_ptr() % 16 for each in arguments))
    if key not in known:
        compiled = kernel.warmup(*arguments, grid=(1,), **options)
        compiled._init_handles()
        limits = torch.cuda.get_device_properties(device)
        warps = compiled.metadata.num_warps
        # Each quarter of a multiprocessor has its own registers, and hands them out eight a thread.
        by_registers = limits.regs_per_multiprocessor // 4 // (triton.cdiv(compiled.n_regs, 8) * 8 * 32) * 4 // warps
        by_memory = limits.shared_memory_per_multiprocessor // (compiled.metadata.shared + 2048)
        by_threads = limits.max_threads_per_multi_processor // (32 * warps)
        known[key] = limits.multi_processor_count * max(1, min(by_registers, by_memory, by_threads, 16))
    return known[key]
'''

PATIENCE = 1 << 23  # polls: a few seconds
