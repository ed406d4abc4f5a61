apiVersion: v2
name: vwgate
description: A gateway for kcp that keeps a deleted workspace's data until its controllers have cleaned up
version: 0.1.0
appVersion: 0.1.0
