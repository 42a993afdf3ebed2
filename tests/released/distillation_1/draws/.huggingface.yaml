configs:
- config_name: default
  data_files:
  - path:
    - data/train-00000.parquet
    - data/train-00001.parquet
    split: train
