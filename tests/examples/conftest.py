import pytest


@pytest.fixture
def tiny_model(tmp_path):
    """A folder with a model whose only tokens are letters. Its large weights make its predictions depend on them."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models

    letters = Tokenizer(models.BPE({chr(ord("a") + index): index for index in range(26)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path)
    sizes = dict(vocab_size=26, n_positions=32, n_embd=64, n_layer=1, n_head=2)
    config = transformers.GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(tmp_path)
    return tmp_path
