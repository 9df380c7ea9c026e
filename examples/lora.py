"""Fine-tune a chat model with LoRA, on JSON Lines of "question" and "answer", such as GSM8K.

pip install peft
python examples/lora.py gsm8k-train.jsonl.gz
"""

import argparse
import gzip
import json

import peft
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

import stoker
from stoker import Mean, Optim, Stage, Task

IGNORED = -100


def with_adapter(base):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(base, config)


def prompt_of(tokenizer, question):
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def encode(tokenizer, question, answer):
    """The loss counts only the answer's tokens."""
    prompt = prompt_of(tokenizer, question)
    reply = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    return {"input_ids": prompt + reply, "labels": [IGNORED] * len(prompt) + reply}


def collate(rows):
    """No attention mask is needed, as padding comes last and the model is causal."""
    return {
        key: pad_sequence([torch.tensor(row[key]) for row in rows], batch_first=True, padding_value=padding)
        for key, padding in (("input_ids", 0), ("labels", IGNORED))
    }


def loss(model, batch):
    logits, labels = model(batch["input_ids"], use_cache=False).logits[:, :-1], batch["labels"][:, 1:]
    total = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
    return Mean(total, (labels != IGNORED).sum())


def answer(model, tokenizer, question):
    ids = torch.tensor([prompt_of(tokenizer, question)], device=model.device)
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=120, do_sample=False)
    return tokenizer.decode(whole[0, ids.shape[1] :], skip_special_tokens=True)


def stage(rows, val, steps, batch_size, watch=None):
    task = Task(rows, loss, val, collate=collate, length=lambda row: len(row["input_ids"]))
    return Stage("lora", task, steps, batch_size, Optim(lr=1e-3), select="loss", watch=watch)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--val-rows", type=int, default=200, help="the file's last rows are held out")
    parser.add_argument("--out", default="runs/lora")
    given = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    with (gzip.open if given.data.endswith(".gz") else open)(given.data, "rb") as file:
        records = [json.loads(line) for line in file if line.strip()]
    rows = [encode(tokenizer, record["question"], record["answer"]) for record in records]
    question = records[-1]["question"]

    # The frozen base takes half the memory in bf16. peft keeps the adapter in fp32.
    dtype = torch.bfloat16 if stoker.Device.of(stoker.Runtime()).precision == "bf16" else torch.float32
    model = with_adapter(transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype))

    def watch(model, step):
        return {"answer": f"{question}\n\n{answer(model, tokenizer, question)}"}

    lora = stage(rows[: -given.val_rows], rows[-given.val_rows :], given.steps, given.batch_size, watch)
    result = stoker.fit(model, lora, given.out, on_event=stoker.Progress())

    # From here on, nothing needs Stoker.
    base = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype)
    tuned = peft.PeftModel.from_pretrained(base, result.path / "model")
    print(question, answer(tuned, tokenizer, question), sep="\n\n")


if __name__ == "__main__":
    main()
