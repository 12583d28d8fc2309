import pytest

from pipeline.data import texts
from pipeline.errors import PipelineError

PAIRS = [("Who, me?", 'A "cat"'), ("42", "Ünï")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'Who, me?\tA "cat"\n\n42\tÜnï'),
        ("a.txt", 'Who, me?\tA "cat"\r\n42\tÜnï\r\n'),
        ("a.TSV", '\ufeffid\tPassage\tQuery\tsplit\n1\tA "cat"\tWho, me?\tdev\n2\tÜnï\t42\tdev\n'),
        ("a.csv", '"Who, me?","A ""cat""",4.5\r\n42,Ünï,0\r\n,,\r\n'),
        ("a.csv", 'left, right, score\n"Who, me?", "A ""cat""", 1\n42, Ünï, 2e-1\n'),
        ("a.jsonl", '["Who, me?", "A \\"cat\\""]\n\n{"id": "x", "document": "Ünï", "query": "42"}\n'),
    ],
)
def test_pairs_are_read_as_users_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert list(texts.read([tmp_path / name], as_pairs=True)) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        ("a.tsv", "a dog\t1\na cat\t0\n", ["a dog", "a cat"]),
        ("a.csv", 'label,text\ngood,"a\ndog"\n', ["a\ndog"]),
        ("a.jsonl", '"a dog"\n{"review": "a cat", "stars": 3}', ["a dog", "a cat"]),
        ("a.txt", "a\tdog\n", ["a\tdog"]),
        ("a.tsv", "a dog\tpositive\na cat\tnegative\n", ["a dog", "a cat"]),
        ("a.csv", "review,sentiment\na dog,good\na cat,bad\n", ["a dog", "a cat"]),
        ("a.csv", "id,title\nd1,a dog\nd2,a cat\n", ["a dog", "a cat"]),
        ("a.csv", "review\na dog\na cat\n", ["a dog", "a cat"]),
        ("a.csv", "cat\na dog\ndog\n", ["cat", "a dog", "dog"]),
        ("a.jsonl", '{"id": "d1", "body": "cat"}', ["cat"]),
        ("a.jsonl", '{"question": "a", "context": "b", "answer": "c"}', [("a", "b")]),
        ("a.csv", "question,answer,context\na,c,b\n", [("a", "b")]),
        ("a.csv", "question,answer\na,c\n", [("a", "c")]),
        ("a.csv", "context,response\na dog,it sat\na cat,it ran\n", [("a dog", "it sat"), ("a cat", "it ran")]),
        ("a.csv", "Tweet text,Sentiment\na dog,good\ncat,bad\n", ["a dog", "cat"]),
        ("a.tsv", "Great\tgood\na dog\tgood\na cat\tbad\n", ["Great", "a dog", "a cat"]),
        ("a.tsv", "Great\t5\na dog\t3\na cat\t1\n", ["Great", "a dog", "a cat"]),
        ("a.csv", "0,1\na dog,1\na cat,0\n", ["a dog", "a cat"]),
        pytest.param("a.csv", "a " * 70_000 + "b", ["a " * 70_000 + "b"], id="long"),
    ],
)
def test_labels_and_headers_are_no_texts(tmp_path, name, content, wanted):
    (tmp_path / name).write_bytes(content.encode())
    assert list(texts.read([tmp_path / name])) == wanted


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a dog\n", "a.txt:1 holds one text"),
        ("a.tsv", "a a\tb b\tc c\n", "has 3 columns of text"),
        ("a.csv", "a,b\nc,d,e\n", "a.csv:2 has 3 columns, and the first row 2. Quote"),
        ("a.csv", 'a,"b\n', "a.csv:1 is not CSV"),
        ("a.csv", "query;passage\na;b\n", "has ';' between its columns"),
        ("a.csv", "Report,\nquery,passage\na,b\n", "a.csv:2 looks like its header"),
        ("a.csv", "query,passage,score\n,,points\n", "a.csv:2 has no text"),
        ("a.csv", "query,passage\n", "has no text"),
        ("a.jsonl", '["a", "b"]\n{', "a.jsonl:2 is not JSON"),
        ("a.jsonl", '{"query": "a", "passage": null}', "a.jsonl:1 holds neither"),
    ],
)
def test_a_file_that_holds_no_pairs_says_where(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode())
    with pytest.raises(PipelineError, match=message):
        list(texts.read([tmp_path / name], as_pairs=True))
