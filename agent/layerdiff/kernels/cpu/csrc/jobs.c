/* Runs a kernel over every row of a tensor. */
#include "binding.h"

int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Task task, void *job);

enum { LARGE_JOB = 1 << 16, ELEMENTS_PER_THREAD = 1 << 15 };

static void run_rows(int64_t begin, int64_t end, void *context) {
    const Job *job = context;
    for (int64_t row = begin; row < end; row++) {
        int64_t offset = row * job->width + job->start, width = job->stop - job->start;
        int64_t left = job->view->count - offset;
        if (job->kind == SUMMARIZE)
            summarize_row(job->view, offset, width, 0, (Row *)job->results + row);
        else if (job->kind == LOGITS)
            summarize_logits(job->view, offset, width, (Top *)job->results + row);
        else if (job->kind == HASHES)
            ((uint64_t *)job->results)[row] = hash_row(job->view, offset, width);
        else
            summarize_row(job->view, offset, left < width ? left : width, offset,
                          (Row *)job->results + row);
    }
}

void run_job(Job *job) {
    if (job->rows * (job->stop - job->start) < LARGE_JOB) {
        run_rows(0, job->rows, job);
        return;
    }
    int64_t grain = ELEMENTS_PER_THREAD / (job->stop - job->start) + 1;
    Py_BEGIN_ALLOW_THREADS
    if (!parallel_for || parallel_for(0, job->rows, grain, run_rows, job) != 0)
        run_rows(0, job->rows, job);
    Py_END_ALLOW_THREADS
}
