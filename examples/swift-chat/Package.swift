// swift-tools-version: 6.0
import PackageDescription

let package = Package(
  name: "swift-chat",
  platforms: [.macOS(.v14)],
  // Without `name`, the dependency would be called after the clone's folder.
  dependencies: [.package(name: "mlxq", path: "../..")],
  targets: [
    .executableTarget(
      name: "swift-chat", dependencies: [.product(name: "MLXQ", package: "mlxq")], path: "Sources")
  ]
)
