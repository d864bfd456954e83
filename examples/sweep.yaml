# How much distillation keeps the old decisions when the whole network trains?
# Run: wandb sweep examples/sweep.yaml, then the agent command that it prints.
method: grid
metric:
  name: cannibalisation/negative_flip_rate
  goal: minimize
parameters:
  model.init_args.distill:
    values: [0.0, 0.3, 1.0, 3.0]
  trainer.max_epochs:
    values: [2, 5]
command:
  - lightning-extend
  - fit
  - --config=examples/text.yaml
  - --model.init_args.trainable=all
  - --trainer.logger.init_args.offline=false
  - ${args}
