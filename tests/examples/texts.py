"""Short labelled texts, which a pretrained model learns in a few steps."""

import csv

WORDS = {
    "dog": ["puppy", "beagle", "terrier", "poodle"],
    "cat": ["kitten", "tabby", "siamese cat", "tomcat"],
    "fruit": ["apple", "banana", "mango", "peach"],
    "bread": ["baguette", "toast", "bagel", "loaf"],
}
TAXONOMY = "parent,child\nall,pet\nall,food\npet,dog\npet,cat\nfood,fruit\nfood,bread\n"


def write_texts(folder, starts):
    """Write texts.csv, with each word after each of `starts`, and taxonomy.csv. Give the rows."""
    rows = [(f"{start} {word}", name) for name in WORDS for word in WORDS[name] for start in starts]
    with (folder / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    (folder / "taxonomy.csv").write_text(TAXONOMY)
    return rows
