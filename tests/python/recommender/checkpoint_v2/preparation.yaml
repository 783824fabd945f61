format_version: 2
command: csv
rows: {train: 120, test: 120}
input: csv
fingerprint: "c31aa3ebda1863eb"
keeps_order: false
header: true
separator: ","
missing: []
columns:
- {name: shop, kind: categorical, vocabulary: vocabularies/cat_0.txt, values: 2, crc32c: 1386543883}
- {name: town, kind: categorical, vocabulary: vocabularies/cat_1.txt, values: 1, crc32c: 3100526805}
- {name: price, kind: numerical, centre: 3.5, spread: 2.0, mean: -0.009956360144059262, deviation: 0.8378257480505649, decimal: point}
- {name: bought, kind: label, positive: "1", negative: "0"}
files:
- feature_spec.yaml
- test/cat_0.bin
- test/cat_1.bin
- test/label.bin
- test/numerical.bin
- train/cat_0.bin
- train/cat_1.bin
- train/label.bin
- train/numerical.bin
- vocabularies/cat_0.txt
- vocabularies/cat_1.txt
