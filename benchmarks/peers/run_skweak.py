"""skweak's HMM on the rules' spans. Run by its own Python, with an input and an output .npz."""

import sys

import numpy as np
import spacy
from skweak import generative
from spacy.tokens import Doc, Span

given, vocabulary = np.load(sys.argv[1]), spacy.blank("en").vocab
ends, kinds = given["ends"], given["kinds"].tolist()
documents = [
    Doc(vocabulary, words=words.tolist()) for words in np.split(given["words"], ends[1:-1])
]
for document in documents:
    for rule in range(int(given["rules"])):
        document.spans[f"rule {rule}"] = []
for number, rule, start, end, kind in given["spans"].tolist():
    document = documents[number]
    document.spans[f"rule {rule}"].append(Span(document, start, end, kinds[kind]))

tags = []
for document in generative.HMM("hmm", kinds).fit_and_aggregate(documents):
    own = ["O"] * len(document)
    for span in document.spans["hmm"]:
        own[span.start : span.end] = [f"B-{span.label_}"] + [f"I-{span.label_}"] * (len(span) - 1)
    tags += own
np.savez(sys.argv[2], tags=np.array(tags))
