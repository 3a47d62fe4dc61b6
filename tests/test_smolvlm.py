"""Real weights for images, from the Hugging Face hub."""

import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

import lmcast
from tests.vision import Idefics3ImageProcessorPil, asking

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_the_prompt_is_the_processors_and_the_answer_sees_the_picture():
    image = Image.new("RGB", (900, 600), "white")
    ImageDraw.Draw(image).ellipse((250, 100, 650, 500), fill="red")
    messages = asking(image, "What colour is the circle?")
    with lmcast.load(SMOLVLM) as model:
        ids = model.tokenize(messages)
    folder = snapshot_download(SMOLVLM, allow_patterns=["*.json"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, 64
    )
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert ids == processor(images=[[image]], text=[text])["input_ids"][0]
    with lmcast.load(SMOLVLM, image_max_tokens=64) as model:
        assert "red" in model.generate(messages, max_tokens=20).text.lower()
