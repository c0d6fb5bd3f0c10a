# A map for an arm under ros2_control's forward command controller.
# Validate it with: safe-node ros policy.onnx ros-arm.yaml --check
version: 1
channels:
  position:
    topic: /joint_states
    type: JointState
    field: position
    names: {shoulder: shoulder_joint, elbow: elbow_joint}
  velocity:
    topic: /joint_states
    type: JointState
    field: velocity
    names: {shoulder: shoulder_joint, elbow: elbow_joint}
command:
  topic: /forward_position_controller/commands
  type: Float64MultiArray
  joints: [shoulder_joint, elbow_joint]
  names: {shoulder: shoulder_joint, elbow: elbow_joint}
