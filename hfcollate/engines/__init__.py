"""Text to bare token ids, exactly as the tokenizer's backend gives them."""

import numpy as np
import pyarrow as pa

from hfcollate.ragged import Ragged
from hfcollate.tokenizer import TokenizerSnapshot


def encode(tok: TokenizerSnapshot, texts: pa.Array, split_special_tokens: bool = False) -> Ragged:
    """The ids of each text, as `tok.id_dtype`, with no special tokens added and nothing cut.

    `texts` is one `string` or `large_string` array without nulls, possibly a slice. `tok.json` is not None.
    """
    found = tok.backend(split_special_tokens).encode_batch_fast(texts.to_pylist(), add_special_tokens=False)
    return Ragged.from_lists([encoding.ids for encoding in found], np.dtype(tok.id_dtype))
