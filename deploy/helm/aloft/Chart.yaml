apiVersion: v2
name: aloft
description: An inference gateway that rents its workers as pods, and knows what every token costs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
