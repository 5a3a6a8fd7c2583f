import gc
import itertools

import psutil
from transformers import PreTrainedTokenizerFast

from shoal_common.heap import trim_heap
from shoal_router.offload import Offloader
from shoal_router.text.tokenizer import Tokenizer


def test_a_dropped_tokenizer_leaves_no_words_behind(tiny_llama):
    """The library would keep about 1 MB each time."""
    text = " ".join(map("".join, itertools.product("abcde", repeat=5)))
    process, offloader = psutil.Process(), Offloader(1)

    def use_and_drop(times):
        for _ in range(times):
            pretrained = PreTrainedTokenizerFast(tokenizer_file=str(tiny_llama / "tokenizer.json"))
            tokenizer = Tokenizer(pretrained, offloader)
            tokenizer.stop_caching_words()
            tokenizer.backend.encode(text)
            gc.collect(1)
        trim_heap(at_once=True)
        return process.memory_info().rss

    before = use_and_drop(2)
    assert use_and_drop(40) - before < 15e6
