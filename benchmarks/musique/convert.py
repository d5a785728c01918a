"""Converts HippoRAG's MuSiQue files to the corpus and the questions that the benchmark reads."""

import argparse
import gzip
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.musique.dataset import Passage, Question


class _Extraction(msgspec.Struct):
    # The title, a line break, and the text.
    passage: str
    # A language model wrote these, so an element can be malformed.
    extracted_entities: list[Any]
    extracted_triples: list[Any]


class _Extractions(msgspec.Struct):
    docs: list[_Extraction]


class _Paragraph(msgspec.Struct):
    title: str
    paragraph_text: str
    is_supporting: bool


class _Sample(msgspec.Struct):
    id: str
    question: str
    paragraphs: list[_Paragraph]


def convert_files(questions_path: Path, extractions_path: Path, output_directory: Path) -> None:
    """Write `corpus.jsonl.gz` and `questions.jsonl`. Raises SystemExit if an input is invalid."""
    extractions = _read_json(extractions_path, _Extractions).docs
    passages = [_convert_passage(index, extraction) for index, extraction in enumerate(extractions)]
    ids_by_text = {passage.full_text: passage.id for passage in passages}
    questions = []
    for sample in _read_json(questions_path, list[_Sample]):
        texts = [f"{item.title}\n{item.paragraph_text}" for item in sample.paragraphs if item.is_supporting]
        if not all(text in ids_by_text for text in texts):
            raise SystemExit(f"a supporting passage of question {sample.id} is not in {extractions_path}")
        supporting = frozenset(ids_by_text[text] for text in texts)
        questions.append(Question(id=sample.id, question=sample.question, hops=len(texts), supporting=supporting))

    encoder = msgspec.json.Encoder(order="deterministic")
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "corpus.jsonl.gz").write_bytes(gzip.compress(encoder.encode_lines(passages)))
    (output_directory / "questions.jsonl").write_bytes(encoder.encode_lines(questions))


def _read_json[Content](path: Path, content_type: type[Content]) -> Content:
    try:
        return msgspec.json.decode(path.read_bytes(), type=content_type)
    except (OSError, msgspec.DecodeError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None


def _convert_passage(passage_id: int, extraction: _Extraction) -> Passage:
    """Return the passage without its malformed entities and triples."""
    title, _, text = extraction.passage.partition("\n")
    entities = sorted({entity for entity in extraction.extracted_entities if isinstance(entity, str)})
    triples = [
        tuple(map(str, triple))
        for triple in extraction.extracted_triples
        if isinstance(triple, list) and len(triple) == 3
    ]
    return Passage(id=passage_id, title=title, text=text, entities=entities, triples=triples)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.musique.convert", description=__doc__)
    parser.add_argument("questions", type=Path, help="musique.json")
    parser.add_argument("extractions", type=Path, help="openie_results_ner_*.json")
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    convert_files(arguments.questions, arguments.extractions, arguments.output_directory)


if __name__ == "__main__":
    main()
