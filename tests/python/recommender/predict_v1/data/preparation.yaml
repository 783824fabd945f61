format_version: 1
command: csv
rows: {train: 400, test: 8}
columns:
- {name: shop, kind: categorical, vocabulary: vocabularies/cat_0.txt}
- {name: price, kind: numerical, centre: 13.25, spread: 6.5, mean: -0.05728822319207619, deviation: 0.8954975731168584}
- {name: bought, kind: label, positive: "1", negative: "0"}
files:
- feature_spec.yaml
- test/cat_0.bin
- test/label.bin
- test/numerical.bin
- train/cat_0.bin
- train/label.bin
- train/numerical.bin
- vocabularies/cat_0.txt
