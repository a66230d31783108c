// swift-tools-version: 6.0
import PackageDescription

// Under swift/, because a Tests/ would collide with tests/ on a Mac's file system.
let package = Package(
  name: "mlxq",
  platforms: [.macOS(.v14)],
  products: [.library(name: "MLXQ", targets: ["MLXQ"])],
  targets: [
    .target(name: "MLXQ", path: "swift/Sources/MLXQ"),
    .testTarget(name: "MLXQTests", dependencies: ["MLXQ"], path: "swift/Tests/MLXQTests"),
  ]
)
