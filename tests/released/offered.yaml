# What the release at 5db4f07 offers. Entries are only ever added.
# An argument that starts with * is keyword-only.
names:
  repadapter_d2:UserError: null
  repadapter_d2:add_repadapter_config: [cfg]
  repadapter_d2.data:Report: [classes, images, objects, warnings]
  repadapter_d2.data:Report.of: [checked]
  repadapter_d2.data:Report.as_json: []
  repadapter_d2.data:Report.table: []
  repadapter_d2.data:Report.as_text: []
  repadapter_d2.data:check_folder: [path, masks]
  repadapter_d2.data:prepare_data: [cfg, '*training=True']
  repadapter_d2.engine:Checkpoint: [model, cfg, step, solver, image, calibrated, devices, pretrained_scales,
    seconds, score=None]
  repadapter_d2.engine:Checkpoint.save: [path]
  repadapter_d2.engine:Checkpoint.recognises: [content]
  repadapter_d2.engine:Checkpoint.load: [path, content=None]
  repadapter_d2.engine:Checkpoint.restore: [model]
  repadapter_d2.engine:Checkpoint.detector: [device='cpu']
  repadapter_d2.engine:Interrupted: null
  repadapter_d2.engine:RunFolder: [path]
  repadapter_d2.engine:RunFolder.holds_a_run: []
  repadapter_d2.engine:RunFolder.last_checkpoint: []
  repadapter_d2.engine:RunFolder.add: [checkpoint]
  repadapter_d2.engine:RunFolder.read_metrics: []
  repadapter_d2.engine:RunFolder.rewind: [step]
  repadapter_d2.engine:console_log: [level=20]
  repadapter_d2.engine:evaluate: [cfg, weights='']
  repadapter_d2.engine:export: [source, kind='detectron2', output=None, config_file=None]
  repadapter_d2.engine:launch: [job, '*cuda', '*devices=1', '*machines=1', '*machine_rank=0', '*url=''auto''']
  repadapter_d2.engine:load_config: [file, overrides=(), data=None]
  repadapter_d2.engine:train: [cfg, resume=False]
  repadapter_d2.evaluation:build_evaluator: [cfg, dataset_name, output_dir=None]
  repadapter_d2.evaluation:format_scores: [results]
  repadapter_d2.export:merged_file: [model, cfg]
  repadapter_d2.export:write_export: [kind, model, cfg, image, folder]
  repadapter_d2.export:write_merged: [model, cfg, image, folder]
  repadapter_d2.layers:FixedBatchNorm2d: []
  repadapter_d2.layers:FixedBatchNorm2d.train: [mode=True]
  repadapter_d2.layers:RepAdapterConv2d: [conv, norm, '*norm_class=<class ''torch.nn.modules.batchnorm.BatchNorm2d''>',
    '*share=0.5', '*fuse=True', '*random_branch=''''']
  repadapter_d2.layers:RepAdapterConv2d.forward: [x]
  repadapter_d2.layers:RepAdapterConv2d.two_branches: [x]
  repadapter_d2.layers:RepAdapterConv2d.merged: [dtype=torch.float64]
  repadapter_d2.layers:RepAdapterConv2d.merged_state: []
  repadapter_d2.layers:SyncedBatchNorm2d: [num_features, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True,
    device=None, dtype=None]
  repadapter_d2.layers:SyncedBatchNorm2d.forward: [x]
  repadapter_d2.layers:adapt: [model, '*pairs=None', '*skip=()', '*share=0.5']
  repadapter_d2.layers:merge: [model]
  repadapter_d2.methods:METHODS: null
  repadapter_d2.methods:CannotMerge: null
  repadapter_d2.methods:Method: [cfg]
  repadapter_d2.methods:Method.adapt: [resnet]
  repadapter_d2.methods:Method.penalties: [resnet]
  repadapter_d2.methods:Method.resting: [resnet, step]
  repadapter_d2.methods:Method.merge: [resnet]
  repadapter_d2.methods:Method.merge_layer: [layer]
  repadapter_d2.methods:Method.require: [holds, key, allowed]
  repadapter_d2.methods:build_method: [cfg]
  repadapter_d2.pretrained:Preprocessing: [format, mean, std, stride_in_1x1, assumed=False]
  repadapter_d2.pretrained:Preprocessing.mirrored: []
  repadapter_d2.pretrained:Weights: [trunk, heads, preprocessing, classes, description, path]
  repadapter_d2.pretrained:check_trunk: [weights, cfg]
  repadapter_d2.pretrained:fetch: [spec]
  repadapter_d2.pretrained:find_weights: [content, path, cfg]
  repadapter_d2.pretrained:load_weights: [model, weights, cfg, batches, filter_norm=0.0]
  repadapter_d2.pretrained:read_file: [path]
  repadapter_d2.pretrained:set_preprocessing: [cfg, weights]
  repadapter_d2.predict:Predictor: [source, device=None]
  repadapter_d2.predict:Predictor.__call__: [image]
  repadapter_d2.methods.base:Method: [cfg]
  repadapter_d2.methods.base:Method.adapt: [resnet]
  repadapter_d2.methods.base:Method.penalties: [resnet]
  repadapter_d2.methods.base:Method.resting: [resnet, step]
  repadapter_d2.methods.base:Method.merge: [resnet]
  repadapter_d2.methods.base:Method.merge_layer: [layer]
  repadapter_d2.methods.base:Method.require: [holds, key, allowed]
  repadapter_d2.methods.base:conv_layers: [module, prefix='']
  repadapter_d2.errors:UserError: null
  repadapter_d2.cli:main: [argv=None]
  repadapter_d2.backbone:build_repadapter_resnet_backbone: [cfg, input_shape]
  repadapter_d2.backbone:build_repadapter_resnet_fpn_backbone: [cfg, input_shape]
keys:
  MODEL.BACKBONE.FREEZE_AT: 0
  MODEL.RESNETS.NORM: BN
  MODEL.WEIGHTS_KEY: ''
  MODEL.TRANSFER.METHOD: rep_adapter
  MODEL.TRANSFER.FILTER_NORM: 0.0
  MODEL.TRANSFER.REP_ADAPTER.SHARE: 0.5
  MODEL.TRANSFER.REP_ADAPTER.FUSE: true
  MODEL.TRANSFER.REP_ADAPTER.TRAIN_DELTA: true
  MODEL.TRANSFER.REP_ADAPTER.ALTERNATE: false
  MODEL.TRANSFER.REP_ADAPTER.SHARED_NORM: false
  MODEL.TRANSFER.REP_ADAPTER.RANDOM_BRANCH: ''
  MODEL.TRANSFER.REP_ADAPTER.TRAIN_FROZEN_KERNEL: false
  MODEL.TRANSFER.FINETUNE.LR_FACTOR: 1.0
  MODEL.TRANSFER.LORA.RANK: 16
  MODEL.TRANSFER.LORA.ALPHA: 16.0
  MODEL.TRANSFER.L2SP.WEIGHT: 0.01
  MODEL.TRANSFER.SNF.LAYERS: 1
  MODEL.TRANSFER.SNF.PENALTY: 0.0
  DATASETS.DIR: ''
  DATASETS.TRAIN_ANNOTATIONS: ''
  DATASETS.TRAIN_IMAGES: ''
  DATASETS.VAL_ANNOTATIONS: ''
  DATASETS.VAL_IMAGES: ''
  DATASETS.HOLDOUT: 0.2
  DATASETS.MAX_TRAIN_IMAGES: 0
  DATASETS.SPLIT_SEED: 0
  DATASETS.EVAL_SPLIT: val
  DATASETS.CLASSES: []
  SOLVER.OPTIMIZER: SGD
  SOLVER.EPOCHS: 12.0
  SOLVER.MIN_ITER: 0
  SOLVER.KEEP_CHECKPOINTS: 2
