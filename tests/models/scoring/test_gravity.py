"""Gravity in inflected languages. The example sentences are model-written."""

import pytest

from tests.support.ranking import rank_static


def rank_texts(query, first_text, second_text):
    """Return the results for two texts, of which the first has the higher similarity."""
    nodes = [
        {"id": "first", "similarity": 0.9, "text": first_text},
        {"id": "second", "similarity": 0.5, "text": second_text},
    ]
    return rank_static({"query": query, "nodes": nodes}).primaries


@pytest.mark.parametrize(
    ("query", "relevant_text", "irrelevant_text"),
    [
        ("Wo ist die Rechnung", "Rechnungen liegen im Archiv", "Die Katze ist müde"),
        ("Wo ist das Buch", "Bücher stehen oben", "Das Wetter ist gut"),
        ("Wer bezahlt die Stromrechnung", "Rechnung beglichen", "Wer bezahlt den Kaffee"),
        ("Где лежит договор", "Договоры хранятся в архиве", "Где спит кошка"),
        ("청구서는 어디에 있나요", "청구서를 보관함에 넣었다", "고양이는 어디에 있나요"),
        ("أين الفاتورة من فضلك", "فاتورتك في الأرشيف", "القطة خرجت من البيت"),
        ("Missä on lasku", "Laskut ovat arkistossa", "Kissa on väsynyt"),
        ("where is the café", "A cafe opens at nine", "The cat is tired"),
        ("best cafe", "Café Central", "best cat"),
        ("where are the unpaid invoices", "One invoice is overdue", "Unpaid leave"),
        ("what is running", "We run it nightly", "Running shoes"),
        # No stem matches here. Gravity does not apply because the other text shares only a possible stop word.
        ("Wer ging mit", "Alle gehen heute", "Katze mit Hut"),
        ("Где этот человек", "Люди ушли домой", "Этот кот устал"),
        ("أين الكتاب من فضلك", "كتب كثيرة هنا", "خرج من هناك"),
        # A text in another script may be a translation.
        ("where is the invoice", "Счета лежат в архиве", "An invoice template"),
    ],
)  # fmt: skip
def test_gravity_does_not_invert_results(query, relevant_text, irrelevant_text):
    first, second = rank_texts(query, relevant_text, irrelevant_text)
    assert (first.id, second.id) == ("first", "second")


@pytest.mark.parametrize(
    ("query", "irrelevant_text", "relevant_text"),
    [
        ("how is the api deployed", "Our holiday plans", "The api is public"),
        ("database migration", "Vacation plans", "Migrations run at night"),
        ("Wo ist die Rechnung", "Katzen schlafen viel", "Rechnungen liegen im Archiv"),
        ("Где договор", "Кошка спит", "Договор в архиве"),
    ],
)
def test_gravity_lowers_text_without_any_query_word(query, irrelevant_text, relevant_text):
    results = rank_texts(query, irrelevant_text, relevant_text)
    assert [(result.id, result.parts.dampening) for result in results] == [("second", 1), ("first", 0.5)]
