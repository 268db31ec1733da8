import pytest


@pytest.fixture(scope="session")
def word_tokenizer(tmp_path_factory):
    """Makes a folder with a tokenizer of the words w0 to w49 (or with another letter), and two added tokens."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    def make(letter="w", added=("<think>",)):
        words = Tokenizer(models.WordLevel({f"{letter}{at}": at for at in range(50)}, f"{letter}0"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
        tokenizer.add_tokens(list(added))
        tokenizer.folder = tmp_path_factory.mktemp("tokenizer")
        tokenizer.save_pretrained(tokenizer.folder)
        return tokenizer

    return make


@pytest.fixture(scope="session")
def tokenizer(word_tokenizer):
    return word_tokenizer()
