version: 1
channels:
  position: {topic: /joint_states, type: JointState, field: position, names: {shoulder: shoulder_joint}}
  velocity: {topic: /joint_states, type: JointState, field: velocity, names: {shoulder: shoulder_joint}}
  to_goal: {topic: /goal, type: Float64MultiArray, order: [z, y, x]}
command:
  topic: /commands
  type: Float64MultiArray
  joints: [shoulder_joint, elbow]
  names: {shoulder: shoulder_joint}
costs: {speed: /speed_cost}
stamps: false
namespace: arm
