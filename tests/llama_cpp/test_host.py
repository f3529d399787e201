"""The program is unharmed, whatever it is and whatever becomes of `layerdiff run`."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.llama_cpp.running import (
    LAYERDIFF,
    environment,
    events_of,
    passes_of,
    server_command,
    serving,
    with_answers,
)
from tests.support.forked import SpooledRun, compare

pytestmark = pytest.mark.slow

PROMPTS = [list(range(5, 45)), list(range(100, 123)), list(range(300, 330))]


def one_by_one(server):
    return [server.complete(prompt, 12)[0] for prompt in PROMPTS]


def both_ways(command, store, **variables):
    """The command's results without layerdiff, and with it."""
    plain, recorded = (
        subprocess.run(
            [*start, *command], env=environment(store, **variables), capture_output=True, text=True
        )
        for start in ([], [*LAYERDIFF, "run", "--"])
    )
    assert (plain.returncode, recorded.returncode) == (0, 0), recorded.stderr[-2000:]
    return plain, recorded


@pytest.fixture(scope="module")
def plain_answers(models, programs, tmp_path_factory):
    store = tmp_path_factory.mktemp("plain") / "run"
    with serving(server_command(programs, models.file()), store, records=False) as server:
        return one_by_one(server)


def test_log_probabilities_are_the_same(models, served, plain_answers):
    assert served(models.file(), one_by_one)[1] == plain_answers


# It prints each product that it asks for, and scales one of them.
OWN_CALLBACK = """
#include <stdio.h>
#include <string.h>
#include "llama.h"
static bool see(struct ggml_tensor *t, bool ask, void *user) {
    if (ask) return t->op == GGML_OP_MUL_MAT || t->op == GGML_OP_ROPE;
    float *values = t->data;
    if (!strcmp(t->src[0]->name, "blk.1.attn_v.weight"))
        for (int i = 0; i < ggml_nelements(t); i++) values[i] *= 1.1f;
    printf("%s %s %a\\n", (char *)user, t->name, values[0]);
    return true;
}
int main(int count, char **words) {
    llama_backend_init();
    struct llama_context_params params = llama_context_default_params();
    params.cb_eval = see, params.cb_eval_user_data = "mine";
    params.n_threads = params.n_threads_batch = 1;
    struct llama_model *model = llama_model_load_from_file(words[1], llama_model_default_params());
    struct llama_context *context = llama_init_from_model(model, params);
    for (llama_token id = 5; id < 25; id++) llama_decode(context, llama_batch_get_one(&id, 1));
}
"""


def compiled(programs, path, source, *flags):
    root = programs.parent
    linking = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-Wl,--no-as-needed", "-lllama"]
    command = ["cc", *flags, f"-I{root}/include", "-xc", "-", "-o", path, *linking, "-lggml-base"]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def test_a_programs_own_callback_keeps_working(models, programs, stores, reference, tmp_path):
    store, program = next(stores), compiled(programs, tmp_path / "program", OWN_CALLBACK)
    plain, recorded = both_ways([program, models.file()], store, STEPS="0-16")
    assert plain.stdout == recorded.stdout and plain.stdout.count("mine") >= 20 * 15
    report = compare(reference(models.checkpoint(), [list(range(5, 22))]), SpooledRun(store))
    assert [each.module for each in report.culprits] == ["model.layers.1.self_attn.v_proj"]


def test_rows_are_dropped_and_counted_while_the_parent_is_stopped(
    models, served, reference, plain_answers
):
    def work(server):
        first = server.complete(PROMPTS[0], 12)
        server.process.send_signal(signal.SIGSTOP)
        try:
            return first + [server.complete(prompt, 12)[0] for prompt in PROMPTS[1:]]
        finally:
            server.process.send_signal(signal.SIGCONT)

    run, answers = served(models.file(), work, QUEUE_BYTES="400KB")
    assert answers == plain_answers
    lost = sum(event.passes for event in events_of(run, "loss"))
    assert 0 < lost == 3 * 12 - len(passes_of(run)) < 3 * 12
    report = compare(reference(models.checkpoint(), with_answers(PROMPTS, answers)), run)
    assert report.culprits == [] and report.coverage.tokens_compared > 0


def test_the_program_outlives_its_parent(models, programs, stores, plain_answers):
    with serving(server_command(programs, models.file()), next(stores)) as server:
        [child] = psutil.Process(server.process.pid).children()
        server.process.kill()
        server.process.wait()
        assert one_by_one(server) == plain_answers
        child.terminate()
        while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
    assert "36 passes were dropped" in server.log.read_text()


CTYPES = """
import ctypes, sys
llama = ctypes.CDLL(sys.argv[1])
Opaque = type("Opaque", (ctypes.Structure,), {"_fields_": [("bytes", ctypes.c_char * 512)]})
for name in ("model_default_params", "context_default_params", "batch_get_one"):
    getattr(llama, "llama_" + name).restype = Opaque
llama.llama_model_load_from_file.restype = llama.llama_init_from_model.restype = ctypes.c_void_p
llama.llama_get_logits.restype = ctypes.POINTER(ctypes.c_float)
llama.llama_backend_init()
model = llama.llama_model_load_from_file(sys.argv[2].encode(), llama.llama_model_default_params())
context = llama.llama_init_from_model(ctypes.c_void_p(model), llama.llama_context_default_params())
ids, context = (ctypes.c_int32 * 3)(5, 6, 7), ctypes.c_void_p(context)
assert llama.llama_decode(context, llama.llama_batch_get_one(ids, 3)) == 0
print(llama.llama_get_logits(context)[300:304])
"""


def test_a_library_that_python_opens_works_and_is_said_to_be_unseen(models, programs, stores):
    store, library = next(stores), programs.parent / "lib" / "libllama.so"
    plain, recorded = both_ways([sys.executable, "-c", CTYPES, library, models.file()], store)
    assert plain.stdout == recorded.stdout != ""
    [unseen] = events_of(SpooledRun(store), "unseen")
    assert "ctypes" in unseen.reason and unseen.reason in recorded.stderr


# In front of the real library, as a build whose `ggml_tensor` has one more field would be.
OTHER_LAYOUT = """
#include <dlfcn.h>
#include "llama.h"
const char *ggml_get_name(const struct ggml_tensor *t) { return t->name + (t->name[0] ? 0 : 8); }
struct llama_model *llama_model_load_from_file(const char *path, struct llama_model_params params) {
    void *real = dlsym(dlopen("libllama.so", RTLD_LAZY), "llama_model_load_from_file");
    return ((__typeof__(llama_model_load_from_file) *)real)(path, params);
}
"""


def test_an_unknown_layout_records_nothing_and_says_why(models, programs, stores, tmp_path):
    store = next(stores)
    compiled(programs, tmp_path / "other.so", OTHER_LAYOUT, "-shared", "-fPIC")
    script = f'LD_PRELOAD="$LD_PRELOAD {tmp_path}/other.so" exec "$@"'
    command = ["sh", "-c", script, "sh", programs / "llama-simple", "-m", models.file(), "-n", "4"]
    plain, recorded = both_ways(command, store)
    assert plain.stdout == recorded.stdout != ""
    run = SpooledRun(store)
    [unseen] = events_of(run, "unseen")
    assert "lays out ggml_tensor" in unseen.reason and passes_of(run) == []
