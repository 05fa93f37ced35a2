"""A two-stage LLM job that survives kill -9: python examples/api_job.py QUESTIONS.jsonl

One call answers each row's "question", and a second grades the answer. The openai SDK reads
OPENAI_API_KEY and OPENAI_BASE_URL. Run it again after a crash, Ctrl-C, an expired key or appended
rows, and it continues. After you edit a prompt, or to retry the failed rows, pass --restart. The
call cache makes each of these pay only for the calls that are new.
"""

import argparse
from pathlib import Path

import openai

import aiopipe as ap

ANSWER_PROMPT = "Solve this problem."
GRADE_PROMPT = "Reply with only a grade from 1 to 5 for this solution."
MAX_OUTPUT_TOKENS = 400


def estimate_tokens(row):
    return len(row["question"] + row.get("answer", "")) // 4 + MAX_OUTPUT_TOKENS


async def run_job(options):
    async with openai.AsyncOpenAI(max_retries=0) as client:  # `map` retries, within the rate limit.
        model = options.model

        async def call_model(prompt, text):
            response = await client.chat.completions.create(
                model=model,
                messages=[{"role": "system", "content": prompt}, {"role": "user", "content": text}],
                max_completion_tokens=MAX_OUTPUT_TOKENS,
            )
            return response.choices[0].message.content, response.usage.total_tokens

        async def answer_question(row):
            answer, token_count = await call_model(ANSWER_PROMPT, row["question"])
            return {"question": row["question"], "answer": answer, "tokens": token_count}

        async def grade_answer(row):
            text = f"{row['question']}\n\n{row['answer']}"
            grade, token_count = await call_model(GRADE_PROMPT, text)
            return row | {"grade": grade, "tokens": token_count}

        directory = options.output_directory
        checkpoint = directory / "answers.ckpt"
        if options.restart:
            checkpoint.unlink(missing_ok=True)

        tokens = ap.RateLimit(
            options.token_limit, per=60, cost=estimate_tokens, actual_cost=lambda row: row["tokens"]
        )
        cache = ap.CallCache(directory / "calls.sqlite")
        return await (
            ap.read_jsonl(options.questions)
            .map(answer_question, concurrency=32, retry=5, timeout=120, rate=tokens, cache=cache)
            .map(grade_answer, concurrency=32, retry=5, timeout=120, rate=tokens, cache=cache)
            .progress("questions")
            .write_jsonl(
                directory / "answers.jsonl",
                checkpoint=checkpoint,
                errors=ap.DeadLetter(directory / "failed.jsonl", on=openai.BadRequestError),
                allow_changes=True,
                overwrite=options.restart,
            )
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="gpt-4o-mini")
    parser.add_argument("--output-directory", type=Path, default=Path())
    parser.add_argument("--token-limit", type=float, default=90_000, help="tokens per minute")
    parser.add_argument("--restart", action="store_true", help="write the output again")
    print(f"{ap.run(run_job(parser.parse_args()))} answers are written")
