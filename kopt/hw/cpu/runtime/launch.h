/* Runs a grid of programs on the threads of PyTorch's OpenMP runtime. launcher.py writes the `Launch`. */

typedef struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags); /* GOMP_parallel */
    int (*thread_number)(void);                                                   /* omp_get_thread_num */
    i64 threads;
    i64 grid[3];
    union {
        i64 integer;
        f64 real;
    } arguments[];
} Launch;

/* Prefetching a single pass pays for data in main memory, and costs a little for data in a cache. */
INLINE int worth_prefetching(const Launch *launch, i64 bytes_a_program) {
    return PREFETCH_SINGLE_PASS && launch->grid[0] * launch->grid[1] * launch->grid[2] * bytes_a_program > 32 << 20;
}

int clock_gettime(int clock, void *time);

INLINE i64 nanoseconds(void) {
    enum { MONOTONIC = 1 };
    i64 time[2];
    clock_gettime(MONOTONIC, time);
    return time[0] * 1000000000 + time[1];
}

typedef int Program(const Launch *, char *scratch, int alone, i32 x, i32 y, i32 z);

/* A thread starts on its own share, the same part of the data that PyTorch's ops give it, and then helps the others. */
typedef struct {
    i64 next ALIGNED;
    i64 end;
} Share;

typedef struct {
    const Launch *launch;
    Program *program, *fallback; /* the second runs where the first has guessed wrong */
    i64 scratch_bytes, chunk;
    Share *shares;
    int threads, status;
} Job;

/* A program returns 0, the number of an assertion that failed, or one of these. */
enum { OUT_OF_MEMORY = -1, WRONG_GUESS = -2 };
enum { LARGEST_ON_STACK = 512 << 10, CHUNKS_PER_SHARE = 16, LEAST_WORK_TO_SHARE = 1 << 17 };

static void run_range(Job *job, char *scratch, i64 first, i64 end) {
    const i64 *grid = job->launch->grid;
    i32 x = first % grid[0], y = first / grid[0] % grid[1], z = first / grid[0] / grid[1];
    for (i64 number = first; number < end; number++) {
        int status = job->program(job->launch, scratch, job->threads == 1, x, y, z);
        if (status == WRONG_GUESS) status = job->fallback(job->launch, scratch, job->threads == 1, x, y, z);
        if (status) __atomic_store_n(&job->status, status, __ATOMIC_RELAXED);
        if (++x < grid[0]) continue;
        x = 0;
        if (++y < grid[1]) continue;
        y = 0;
        z++;
    }
}

static void run_thread(void *argument) {
    Job *job = argument;
    int on_stack = job->scratch_bytes <= LARGEST_ON_STACK;
    char *memory = on_stack ? __builtin_alloca(job->scratch_bytes + 64) : __builtin_malloc(job->scratch_bytes + 64);
    if (!memory) {
        __atomic_store_n(&job->status, OUT_OF_MEMORY, __ATOMIC_RELAXED);
        return;
    }
    char *scratch = memory + (-(u64)memory & 63);
    int own = job->threads == 1 ? 0 : job->launch->thread_number();
    for (int turn = 0; turn < job->threads; turn++) {
        Share *share = &job->shares[(own + turn) % job->threads];
        for (i64 first; (first = __atomic_fetch_add(&share->next, job->chunk, __ATOMIC_RELAXED)) < share->end;)
            run_range(job, scratch, first, MIN(first + job->chunk, share->end));
    }
    if (!on_stack) __builtin_free(memory);
}

/* `work` estimates how much one program does. */
static int run_grid(const Launch *launch, Program *program, Program *fallback, i64 scratch_bytes, i64 work) {
    if (launch->grid[0] <= 0 || launch->grid[1] <= 0 || launch->grid[2] <= 0) return 0;
    i64 programs = launch->grid[0] * launch->grid[1] * launch->grid[2];
    /* Never fewer threads than asked for, unless one: libgomp ends those that a smaller team leaves idle. */
    int threads = programs == 1 || (f64)programs * work < LEAST_WORK_TO_SHARE ? 1 : launch->threads;
    Share shares[threads];
    i64 each = (programs + threads - 1) / threads;
    for (int i = 0; i < threads; i++) shares[i] = (Share){i * each, MIN((i + 1) * each, programs)};
    i64 chunk = threads == 1 ? each : MAX(1, each / CHUNKS_PER_SHARE);
    Job job = {launch, program, fallback, scratch_bytes, chunk, shares, threads};
    if (threads == 1)
        run_thread(&job);
    else
        launch->parallel(run_thread, &job, threads, 0);
    return job.status;
}
