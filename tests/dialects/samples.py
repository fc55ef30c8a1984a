"""A valid config of each source in each of its forms, with the facts that it needs."""

_RAMP = {"initial_learning_rate": 0, "end_learning_rate": 0.01, "total_iters": 10}
_COSINE = {"initial_learning_rate": 0.01, "end_learning_rate": 0.001, "total_iters": 90}
_DECAY = {"initial_val": 0.1, "end_val": 0.0, "total_iters": 50, "param_group_tags": "first"}
_NET = {
    "type": "MLPNet",
    "shared": False,
    "use_same_optim": False,
    "clip_grad_val": 0.5,
    "actor_optim_spec": {"name": "GlobalAdam", "lr": 1e-3, "betas": [0.9, 0.99]},
    "critic_optim_spec": {"name": "Lookahead", "optimizer": "RAdam", "lr": 3e-3, "k": 3},
    "lr_scheduler_spec": {"name": "LinearToZero", "frame": 1000},
}
_PPO = {"name": "PPO", "time_horizon": 4, "minibatch_size": 4, "training_epoch": 2}
_DQN = {"name": "DQN", "training_frequency": 5, "training_iter": 2, "training_batch_iter": 3}

SAMPLES = {
    "cerebras": {
        "trainer": {
            "init": {
                "optimizer": {
                    "AdamW": {
                        "betas": [0.9, 0.95],
                        "weight_decay": 0.1,
                        "adjust_learning_rate": {"decoder_kernel": 0.5},
                        "params": [{"params": "*.dense.*", "tag": "first"}],
                    }
                },
                "schedulers": [
                    {
                        "SequentialLR": {
                            "schedulers": [{"LinearLR": _RAMP}, {"CosineDecayLR": _COSINE}]
                        }
                    },
                    {"LinearWD": _DECAY},
                ],
                "precision": {
                    "enabled": True,
                    "fp16_type": "float16",
                    "loss_scaling_factor": "dynamic",
                    "initial_loss_scale": 1024,
                    "max_gradient_norm": 1.0,
                },
                "loop": {"max_steps": 100, "grad_accum_steps": 2},
            }
        }
    },
    "cerebras flat": {
        "optimizer": {
            "optimizer_type": "SGD",
            "momentum": 0.9,
            "weight_decay_rate": 0.1,
            "max_gradient_value": 1.0,
            "loss_scaling_factor": 128,
            "learning_rate": [
                {"scheduler": "Linear", **_RAMP},
                {
                    "scheduler": "PiecewiseConstant",
                    "learning_rates": [0.1, 0.01],
                    "milestones": [5],
                    "total_iters": 20,
                },
                {"scheduler": "CosineDecay", **_COSINE},
            ],
        },
        "runconfig": {"max_steps": 100},
    },
    "recap": {
        "training": {"num_train_steps": 100, "gradient_accumulation": 2},
        "optimizer": {
            "adam": {"beta_1": 0.95, "beta_2": 0.999, "epsilon": 1e-7},
            "multi_task_learning_rates": {
                "tower_learning_rates": {
                    "post.like": {
                        "linear_ramp_to_constant": {"learning_rate": 0.1, "num_ramp_steps": 5}
                    },
                    "reply": {
                        "piecewise_constant": {
                            "learning_rate_boundaries": [4],
                            "learning_rate_values": [0.5, 0.2],
                        }
                    },
                },
                "backbone_learning_rate": {"constant": 1e-4},
            },
        },
    },
    "recap generic": {
        "optimizer": {
            "sgd": {"lr": 0.1, "momentum": 0.9},
            "learning_rate": {
                "linear_ramp_to_cosine": {
                    "learning_rate": 1,
                    "final_learning_rate": 0.1,
                    "num_ramp_steps": 5,
                    "final_num_steps": 20,
                }
            },
        }
    },
    "consistency": {
        "optim": "adam_fp16",
        "learning_rate": 0.01,
        "epochs": 2,
        "warmup_perc": 0.25,
        "weight_decay": 0.1,
        "batch_size": 4,
        "acc_batch_size": 8,
        "clip": 5.0,
        "fix_bert": 0,
    },
    "consistency plain": {
        "optim": "adam",
        "learning_rate": 0.01,
        "adam_betas": "0.9,0.999",
        "clip": 1,
    },
    "emmental": {
        "meta_config": {"seed": 1},
        "learner_config": {
            "n_epochs": 4,
            "fp16": True,
            "optimizer_config": {
                "optimizer": "adamw",
                "lr": 1e-3,
                "l2": 0.01,
                "grad_clip": 1.0,
                "gradient_accumulation_steps": 2,
                "adamw_config": {"betas": [0.9, 0.99], "amsgrad": True},
            },
            "lr_scheduler_config": {
                "lr_scheduler": "multi_step",
                "lr_scheduler_step_unit": "batch",
                "lr_scheduler_step_freq": 2,
                "warmup_steps": 1,
                "warmup_unit": "epoch",
                "min_lr": 1e-6,
                "reset_state": True,
                "multi_step_config": {"milestones": [5, 9], "gamma": 0.5},
            },
        },
    },
    "emmental plateau": {
        "n_steps": 50,
        "optimizer_config": {"optimizer": "sgd", "lr": 0.1, "sgd_config": {"momentum": 0.9}},
        "lr_scheduler_config": {
            "lr_scheduler": "plateau",
            "warmup_percentage": 0.1,
            "plateau_config": {"metric": "model/train/all/loss", "factor": 0.5, "patience": 2},
        },
    },
    "emmental cycle": {
        "n_epochs": 2,
        "optimizer_config": {"optimizer": "adam", "lr": 0.1},
        "lr_scheduler_config": {
            "lr_scheduler": "one_cycle",
            "one_cycle_config": {"max_lr": 0.1, "pct_start": 0.3, "cycle_momentum": True},
        },
    },
    "slm_lab": {
        "ppo_cartpole": {
            "agent": [{"algorithm": _PPO, "memory": {"name": "OnPolicyBatchReplay"}, "net": _NET}],
            "env": [{"num_envs": 4, "max_frame": 1000}],
            "meta": {"distributed": False},
        }
    },
    "slm_lab v5": {
        "agent": {
            "algorithm": _DQN,
            "memory": {"name": "Replay", "batch_size": 8},
            "net": {
                "optim_spec": {"name": "RMSprop", "lr": 1e-3, "alpha": 0.9},
                "lr_scheduler_spec": {"name": "StepLR", "step_size": 100, "gamma": 0.9},
            },
        },
        "env": {"num_envs": 2, "max_frame": 1000},
    },
}
FACTS = {"steps_per_epoch": 10}
